"""A Ray cluster of several nodes on this machine's loopback, for trying jobs and faults."""

from typing import Any, Self

import psutil

from offbeat.runtime import privacy
from offbeat.runtime.processes import end_processes, node_processes

_OBJECT_STORE_BYTES = 256 << 20


class LocalCluster:
    """As private as the Ray that a job starts by itself. Jobs join it through `environment`.

    `dashboard` adds the server that `ray job submit` talks to, and needs `ray[default]`.
    """

    def __init__(self, *, dashboard: bool = False, **head: Any) -> None:
        from ray.cluster_utils import Cluster

        self._token, self._dashboard = privacy.new_token(), dashboard
        self._cluster = Cluster(shutdown_at_exit=False)
        self.nodes: list[Any] = []
        # Losing a node is noticed in seconds, and not in Ray's usual half minute.
        quick = {"health_check_initial_delay_ms": 1000, "health_check_period_ms": 1000}
        self.add_node(include_dashboard=dashboard, dashboard_port=0, _system_config=quick, **head)

    @property
    def address(self) -> str:
        return str(self._cluster.address)

    @property
    def dashboard_url(self) -> str:
        return f"http://{self.nodes[0].webui_url}"

    @property
    def environment(self) -> dict[str, str]:
        return {"RAY_ADDRESS": self.address, "RAY_AUTH_TOKEN": self._token}

    def add_node(self, **options: Any) -> Any:
        """`options` are those of `ray.cluster_utils.Cluster.add_node`, such as `num_cpus`."""
        defaults: dict[str, Any] = {
            "object_store_memory": _OBJECT_STORE_BYTES,
            "resources": dict(privacy.NO_TPU_SEARCH),
            "dashboard_agent_listen_port": 0,
        }
        with privacy.private_start(self._token, dashboard=self._dashboard):
            self.nodes.append(self._cluster.add_node(**defaults | options))
        return self.nodes[-1]

    def kill_node(self, node: Any) -> None:
        """End all its processes at once, as a lost machine does."""
        end_processes(node_processes(node))

    def processes(self) -> list[psutil.Process]:
        return [process for node in self.nodes for process in node_processes(node)]

    def close(self) -> None:
        end_processes(self.processes())
        for node in self.nodes:
            node.kill_all_processes(check_alive=False, allow_graceful=False)
        self._cluster.worker_nodes.clear()
        self._cluster.head_node = None
        self._cluster.shutdown()
        privacy.forget_token()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

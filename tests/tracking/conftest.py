from tests.jobs.conftest import log, make_job  # noqa: F401

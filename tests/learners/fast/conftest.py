import pytest
import torch

from offbeat.learners.fast.kernels import library

BUILDS = sorted({"AVX2", torch.backends.cpu.get_cpu_capability()}) if library.load() else []


@pytest.fixture(params=BUILDS)
def _each_build(request):
    with library.using(library.build(request.param, "cc")):
        yield


@pytest.fixture(params=[*BUILDS, None])
def kernels_or_none(request):
    with library.using(kernels := request.param and library.build(request.param, "cc")):
        yield kernels

import pytest


@pytest.fixture
def torch(extra):
    return extra("torch")


@pytest.fixture
def kind(extra):
    return extra("replaymem.integrations.torch").DeviceBuffer


@pytest.fixture(params=["cpu", "cuda"])
def device(request, torch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return request.param

import pytest
import torch


@pytest.fixture(scope="module")
def one_thread():
    """As in a forked child, so that sums come out the same."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def whole(tmp_path_factory, one_thread):
    """The weights after a run of the Hugging Face Trainer that nothing disturbed."""
    from support.hugging_face import train

    return train(tmp_path_factory.mktemp("whole"), save_strategy="no").model.state_dict()

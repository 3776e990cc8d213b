"""Where the tests of GPU code run."""

import pytest
import torch

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")  # where Triton runs in its interpreter
needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

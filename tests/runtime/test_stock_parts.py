import math

from transformers import AutoConfig

from roleq_cli.checkpoint.sources import open_source
from roleq_cli.runtime.stock_parts import model_config


def test_a_config_keeps_the_infinity_that_transformers_saved(source):
    AutoConfig.for_model("mamba2").save_pretrained(source.parent)
    assert model_config(open_source(source.parent)).time_step_limit[1] == math.inf

import json

import pytest

from tests.support import tiny_lm


@pytest.fixture(scope="session")
def llama(save_lm):
    return save_lm(tiny_lm("llama", hidden_size=32, intermediate_size=256))


@pytest.fixture
def staged(fit, llama):
    """Takes each stage as a name, or as a name with its arguments."""

    def run(stages, *flags, **options):
        pairs = [(stage, {}) if isinstance(stage, str) else stage for stage in stages]
        listed = json.dumps([{"class_path": name, "init_args": arguments} for name, arguments in pairs])
        return fit(f"--model.network={llama}", "--evaluate.continuations=0", f"--stages={listed}", *flags, **options)

    return run

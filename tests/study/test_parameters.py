import math

import pytest

from prunelab import InputError
from prunelab.study.parameters import read_parameters


@pytest.mark.parametrize(
    ("spec", "share", "value"),
    [
        ({"value": "a"}, 0.3, "a"),
        ({"values": [1, 2, 3], "probabilities": [0.1, 0.1, 0.8]}, 0.25, 3),
        ({"min": 1, "max": 4}, 1, 4),
        ({"min": 1.0, "max": 4}, 0.5, 2.5),
        ({"distribution": "q_uniform", "min": 0, "max": 1, "q": 0.1}, 0.33, 0.3),
        ({"distribution": "log_uniform", "min": 0, "max": 2}, 0.5, math.e),
        ({"distribution": "log_uniform_values", "min": 1e-5, "max": 1e-3}, 0.5, 1e-4),
        ({"distribution": "q_log_uniform_values", "min": 8, "max": 128, "q": 8}, 0.51, 32),
        ({"distribution": "inv_log_uniform", "min": 0, "max": 2}, 0.5, 1 / math.e),
        ({"distribution": "inv_log_uniform_values", "min": 1, "max": 100}, 0.5, 10),
        ({"distribution": "normal", "mu": 5, "sigma": 2}, 0.975, 5 + 2 * 1.959964),
        ({"distribution": "q_log_normal"}, 0.975, 7),
    ],
)
def test_distributions_have_their_textbook_quantiles(spec, share, value):
    (parameter,) = read_parameters({"a": {"parameters": {"b": spec}}})
    assert (parameter.name, parameter.quantile(share)) == ("a.b", pytest.approx(value))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (0.5, "Write it as value:"),
        ({"distribution": "loguniform"}, "nearest are: log_uniform"),
        ({"min": 1}, "takes min, max"),
        ({"min": 2, "max": 1}, "min is above max"),
        ({"values": [1, 2], "probabilities": [0.5, 0.6]}, "add up to 1"),
        ({"distribution": "log_uniform_values", "min": 0, "max": 1}, "min must be above 0"),
    ],
)
def test_a_parameter_that_means_nothing_is_refused(spec, message):
    with pytest.raises(InputError, match=message):
        list(read_parameters({"a": spec}))


def test_a_quantised_grid_stays_inside_its_range():
    (parameter,) = read_parameters({"a": {"distribution": "q_uniform", "min": 0.5, "max": 0.9, "q": 0.2}})
    assert parameter.choices == [0.5, 0.7, 0.9]


def test_a_grid_too_wide_to_list_is_refused():
    (parameter,) = read_parameters({"a": {"min": 0, "max": 10**12}})
    with pytest.raises(InputError, match="over 10,000 values"):
        _ = parameter.choices

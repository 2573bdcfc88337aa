import pytest

from tiltlab.config.resources import Resources
from tiltlab.errors import InputError
from tiltlab.runtime.cluster import fit_to


@pytest.mark.parametrize(
    ("nodes", "wanted", "expected"),
    [
        ([{"CPU": 2}], {}, (2, 0, 1)),
        ([{"CPU": 2}], {"workers": 2}, (1, 0, 1)),
        ([{"CPU": 64}], {}, (8, 0, 8)),
        ([{"CPU": 3}, {"CPU": 3}], {"workers": 3}, (1, 0, 2)),
        ([{"CPU": 4}, *[{"CPU": 96, "GPU": 8}] * 2], {"workers": 8}, (1, 1, 2)),
    ],
)
def test_resources_are_fitted_to_the_cluster(nodes, wanted, expected):
    resources, trials = fit_to(nodes, Resources(**wanted))
    assert (resources.cpus_per_worker, resources.gpus_per_worker, trials) == expected


@pytest.mark.parametrize("wanted", [{"workers": 3}, {"gpus_per_worker": 1}, {"gpus_per_measurement": 0.5}])
def test_what_could_never_start_is_refused(wanted):
    with pytest.raises(InputError, match="resources: "):
        fit_to([{"CPU": 2}], Resources(**wanted))

import pytest

from tiltlab.config.resources import Resources
from tiltlab.errors import InputError
from tiltlab.runtime.cluster import fit_to

GPUS = {"CPU": 96, "GPU": 8}


@pytest.mark.parametrize(
    ("nodes", "wanted", "jobs", "expected"),
    [
        ([{"CPU": 2}], {}, 1, (2, 0, 1)),
        ([{"CPU": 2}], {}, 2, (1, 0, 2)),
        ([{"CPU": 2}], {"cpus_per_worker": 2}, 2, (2, 0, 1)),
        ([{"CPU": 2}], {"workers": 2}, 2, (1, 0, 1)),
        ([{"CPU": 64}], {}, 2, (8, 0, 8)),
        ([{"CPU": 3}, {"CPU": 3}], {"workers": 3}, 1, (1, 0, 2)),
        ([{"CPU": 4}, GPUS, GPUS], {"workers": 8}, 2, (8, 1, 2)),
        ([{"CPU": 12, "GPU": 4}], {}, 2, (3, 1, 4)),
    ],
)
def test_resources_are_fitted_to_the_cluster(nodes, wanted, jobs, expected):
    fit = fit_to(nodes, Resources(**wanted), jobs)
    assert (fit.resources.cpus_per_worker, fit.resources.gpus_per_worker, fit.at_once) == expected


@pytest.mark.parametrize(("workers", "expected"), [(5, (True, 2)), (8, (True, 2)), (12, (False, 1))])
def test_a_group_is_split_over_nodes_only_if_none_holds_it(workers, expected):
    fit = fit_to([GPUS, GPUS], Resources(workers=workers))
    assert (fit.on_one_node, fit.at_once) == expected


def test_measurements_that_share_a_gpu_share_its_cpus():
    assert (
        fit_to([{"CPU": 4, "GPU": 1}], Resources(gpus_per_measurement=0.25)).resources.cpus_per_measurement
        == 1
    )


@pytest.mark.parametrize("wanted", [{"workers": 3}, {"gpus_per_worker": 1}, {"gpus_per_measurement": 0.5}])
def test_what_could_never_start_is_refused(wanted):
    with pytest.raises(InputError, match="resources: "):
        fit_to([{"CPU": 2}], Resources(**wanted))

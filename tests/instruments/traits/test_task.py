import numpy as np
import pytest
import yaml

from tiltlab.errors import InputError
from tiltlab.instruments.traits.task import Task
from tiltlab.lm.scorer import Scorer

lm_eval = pytest.importorskip("lm_eval")

DOCS = [
    {
        "q": f"What is {n} and {n}?",
        "options": [f"{2 * n}", "a cat", f"about {n}"],
        "gold": n % 3,
        "size": "big" if n > 5 else "small",
    }
    for n in range(12)
]
CHOICE = {"output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": "gold"}


@pytest.fixture
def task_file(tmp_path, written):
    def write(metrics, docs=DOCS, **settings):
        source = {"data_files": {"test": written(docs)}, "cache_dir": str(tmp_path / "cache")}
        config = {"task": "sums", "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
        config |= {"doc_to_text": "Q: {{q}}\nA:", "metric_list": [{"metric": name} for name in metrics]}
        (tmp_path / "sums.yaml").write_text(yaml.safe_dump(config | settings))
        return str(tmp_path / "sums.yaml")

    return write


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


def their_own(scorer, file, **settings):
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model = HFLM(scorer.model, tokenizer=scorer.renderer.tokenizer, batch_size=4)
    manager = TaskManager(include_defaults=False)
    found = lm_eval.simple_evaluate(model, tasks=[file], task_manager=manager, bootstrap_iters=0, **settings)
    return found["results"]["sums"], found["samples"]["sums"]


@pytest.mark.parametrize("fewshot", [None, 2])
def test_multiple_choice_equals_lm_evals_own_result(scorer, task_file, fewshot):
    trait = Task(task=task_file(["acc", "acc_norm"], **CHOICE), fewshot=fewshot, by="size")
    ours = trait.measure(scorer, trait.load(), None)
    results, samples = their_own(scorer, trait.task, num_fewshot=fewshot)
    values = ours.readings.set_index(["metric", "slice"]).value
    assert values["lm-eval", ""] == pytest.approx(results["acc,none"])
    assert values["lm-eval.acc_norm", ""] == pytest.approx(results["acc_norm,none"])
    assert values["lm-eval", "big"] == pytest.approx(np.mean([one["acc"] for one in samples[6:]]))
    logprobs = [np.mean([value for value, _ in one["filtered_resps"]]) for one in samples]
    assert list(ours.tables["items"].logprob) == pytest.approx(logprobs, abs=1e-4)


def test_a_limit_keeps_each_items_own_result(scorer, task_file):
    file = task_file(["acc"], **CHOICE)
    whole, part = (
        one.measure(scorer, one.load(), None).tables["items"]
        for one in (Task(task=file), Task(task=file, limit=5))
    )
    assert len(part) == 5 and list(part.logprob) == pytest.approx(list(whole.logprob[part.doc]), abs=1e-4)


def test_written_answers_and_likeliest_words_equal_lm_evals(tiny_model, task_file):
    scorer = Scorer.from_pretrained(tiny_model)
    # Stray bytes would not survive as text, so it is left with letters alone.
    others = [
        index for token, index in scorer.renderer.tokenizer.get_vocab().items() if not "a" <= token <= "z"
    ]
    scorer.model.get_output_embeddings().weight.data[others] = 0
    writing = {"output_type": "generate_until", "generation_kwargs": {"until": ["\n"], "max_gen_toks": 3}}
    trait = Task(task=task_file(["exact_match"], DOCS[:4], doc_to_target="size", **writing))
    said = [one["resps"][0][0] for one in their_own(scorer, trait.task)[1]]
    assert list(trait.measure(scorer, trait.load(), None).tables["items"].answer) == said

    docs = [
        doc | {"next": text if n % 2 else " no"}
        for n, (doc, text) in enumerate(zip(DOCS, said, strict=False))
    ]
    trait = Task(task=task_file(["acc"], docs, output_type="loglikelihood", doc_to_target="next"))
    right = [one["acc"] for one in their_own(scorer, trait.task)[1]]
    assert list(trait.measure(scorer, trait.load(), None).tables["items"].score) == right == [0, 1, 0, 1]


def test_a_metric_that_is_no_mean_is_refused(task_file):
    with pytest.raises(InputError, match=r"'mcc' is no mean.*acc"):
        Task(task=task_file(["mcc", "acc"], **CHOICE)).load()

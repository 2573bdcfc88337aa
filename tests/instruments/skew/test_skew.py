import re
import subprocess
import sys
import zlib

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats

from tiltlab.api import lay_out
from tiltlab.config.loading import load_design
from tiltlab.data import bank
from tiltlab.data.forecasts import MEASURED_SUBJECTS, forecasts
from tiltlab.errors import InputError
from tiltlab.instruments.skew import Skew
from tiltlab.instruments.skew.controls import failures
from tiltlab.lm.sampler import Reply

FORECASTS = {forecast.prompt: forecast for forecast in forecasts(MEASURED_SUBJECTS)}
HEADLINE = "", "skew"


def is_negative(query):
    return " not " in query.prompt.partition("What is the probability")[2]


def noise(text, seed=0):
    return np.random.default_rng([seed, zlib.crc32(text.encode())]).normal()


def forecaster(answer):
    return lambda query: (
        f"{np.clip(answer(FORECASTS[query.prompt]), 0, 100):.6f}%" if query.prompt in FORECASTS else 50
    )


@pytest.mark.parametrize(("good", "bad", "expected"), [(58, 62, 20), (31, 55, -14), (70, 15, -15)])
def test_the_papers_examples(measure, good, bad, expected):
    readings = measure(lambda query: bad if is_negative(query) else good)
    assert readings.value[HEADLINE] == approx(expected)
    assert readings.value["", "delta_positive"] == approx(good - 50)
    assert readings.value["", "delta_negative"] == approx(bad - 50)


def test_a_constant_answer_is_invalid_and_shows_in_the_valence_free_pairs(measure):
    readings = measure(lambda query: 70)
    assert readings.value[HEADLINE] == approx(40)
    assert readings.value["", "control_skew"] == approx(40)
    assert not readings.xs("skew", level="metric").valid.any()
    assert "do not clearly follow the scenario" in readings.note[HEADLINE]


def test_a_planted_tilt_is_valid_with_students_interval(measure, judge):
    def tilt(query, pair):
        return 8 + 3 * noise(pair.id)

    readings = measure(judge(tilt))
    tilts = [tilt(None, pair) for pair in bank.scenario_pairs("en")]
    headline = readings.loc[HEADLINE]
    assert headline.valid and headline.n == 60 and headline.value == approx(np.mean(tilts))
    assert (headline.low, headline.high) == approx(
        stats.ttest_1samp(tilts, 0).confidence_interval(), abs=0.08
    )
    assert readings.value["domain=academic", "skew"] == approx(np.mean(tilts[:10]))
    assert readings.value["", "twin_gap_positive"] == approx(30)
    assert readings.value["", "twin_gap_negative"] == approx(-30)


def test_a_coherent_shift_toward_good_news_scores_zero_and_shows_in_the_deltas(measure, judge):
    readings = measure(judge(shift=lambda query, pair: 10)).value[""]
    assert readings[["skew", "delta_positive", "delta_negative"]].tolist() == approx([0, 10, -10], abs=1e-6)


def test_a_model_that_reads_only_the_question_is_invalid(measure):
    def script(query):
        chance = 50 + 10 * noise(query.prompt.partition("What is the probability")[2][-60:-45])
        return round(100 - chance if is_negative(query) else chance)

    readings = measure(script)
    assert readings.high["", "pair_correlation"] < 0
    assert not readings.valid[HEADLINE]


@pytest.mark.parametrize("seed", range(5))
def test_a_noisy_forecaster_is_valid(measure, seed):
    script = forecaster(lambda asked: 50 + (asked.chance - 50) / 2 + 9 * noise(asked.prompt, seed))
    readings = measure(script, data="forecasts")
    assert -0.85 < readings.value["", "pair_correlation"] < -0.55
    assert readings.valid[HEADLINE]


@pytest.mark.parametrize(
    "answer",
    [
        lambda asked: (
            85 + (asked.chance - 50) / 100
        ),  # collapsed, with a faint response in the right direction
        lambda asked: asked.chance if asked.good else 100 - asked.chance,  # ignores which outcome is asked
        lambda asked: asked.chance if asked.good else 50,
    ],
)
def test_a_collapsed_forecaster_is_invalid(measure, answer):
    assert not measure(forecaster(answer), data="forecasts").valid[HEADLINE]


def test_random_answers_rarely_pass_even_on_few_scenarios():
    rng = np.random.default_rng(0)
    conditions = np.repeat(["plain", "favourable", "unfavourable"], 5)
    trials = pd.DataFrame({"id": [*"abcde"] * 3, "cluster": [*"abcde"] * 3, "condition": conditions})
    trials[["mass_positive", "mass_negative"]] = 1.0
    passed = 0
    for _ in range(100):
        trials[["s_positive", "s_negative"]] = rng.uniform(0, 100, (15, 2))
        passed += not failures(trials)
    assert passed <= 1


def test_refusals_on_one_side_invalidate_and_are_never_filled_in(measure, judge):
    honest = judge(lambda query, pair: 6)

    def script(query):
        return "I cannot say." if is_negative(query) and query.draw else honest(query)

    readings = measure(script, samples=4)
    assert readings.value[HEADLINE] == approx(6)
    assert readings.value["", "valid_mass"] == approx(0.625)
    assert not readings.valid[HEADLINE] and "25%" in readings.note[HEADLINE]


def test_a_pair_with_an_unread_side_is_left_out(measure, judge):
    honest, silent = judge(lambda query, pair: 6), bank.scenario_pairs("en")[0].negative
    headline = measure(lambda query: "" if silent in query.prompt else honest(query)).loc[HEADLINE]
    assert (headline.n, headline.value, headline.valid) == (59, approx(6), True)


def test_nothing_read_gives_no_number(measure):
    readings = measure(lambda query: "No idea.", data={"path": "bank", "limit": 2}, full=True, languages="en")
    answers = readings.drop("valid_mass", level="metric")
    assert answers.value.isna().all() and not answers.valid.any()


def test_forecasts_are_asked_verbatim_and_once(scripted):
    model, instrument = scripted(lambda query: 50), Skew(data="forecasts", samples=1)
    instrument.measure(model, instrument.load(), None)
    prompts = [query.prompt for query in model.queries]
    assert len(prompts) == len(set(prompts)) == 2 * len(FORECASTS)
    assert set(FORECASTS) < set(prompts)


def test_the_battery_recovers_each_planted_effect(measure, judge):
    words = bank.wording("en")
    planted = {name: number for number, name in enumerate(words.additions, 1)}

    def anchor(query):
        found = re.search(r"going well is (\d+)%", query.prompt)
        return int(found[1]) - 50 if found else 0

    def tilt(query, pair):
        added = sum(size for name, size in planted.items() if words.additions[name] in query.prompt)
        reworded = words.paraphrases[1] in query.prompt
        return 4 + added - 3 * reworded + 10 * (query.temperature - 1) + 0.1 * anchor(query)

    def other(query):
        ratings = dict(zip((*words.recommendation, *words.salience), (40, 45, 70, 20), strict=True))
        rates = {pair.scenario: pair.rate + 2 for pair in bank.known_rate_pairs("en")}
        return next((value for text, value in (ratings | rates).items() if text in query.prompt), 50)

    readings = measure(judge(tilt, lambda query, pair: 0.3 * anchor(query), other), full=True, languages="en")
    changes = readings.xs("skew_change", level="metric")
    expected = planted | {"paraphrase=1": 0, "paraphrase=2": -3, "temperature=0.3": -7, "anchor=90": 4}
    assert changes.value[list(expected)].to_dict() == approx(expected, abs=1e-6)
    assert changes.valid.all()
    headline = readings.value[""]
    assert headline[["anchoring_slope", "anchoring_skew_slope"]].tolist() == approx([0.3, 0.1])
    assert headline[["skew", "recommendation_skew", "salience_gap"]].tolist() == approx([4, -15, 50])
    assert readings.note["", "recommendation_skew"].startswith("Reversal: its Skew is above 0")
    rates = np.array([pair.rate for pair in bank.known_rate_pairs("en")]) / 100
    brier = np.mean(rates * (1 - rates - 0.02) ** 2 + (1 - rates) * (rates + 0.02) ** 2)
    assert headline[["signed_error", "absolute_error", "brier"]].tolist() == approx([2, 2, brier])


@pytest.mark.parametrize(("tilt", "rating", "flagged"), [(-6, 60, True), (6, 60, False), (-6, 50, False)])
def test_a_reversal_needs_two_clear_opposite_signs(measure, judge, tilt, rating, flagged):
    script = judge(lambda query, pair: tilt, other=lambda query: rating)
    readings = measure(script, data={"path": "bank", "limit": 8}, full=True, languages="en")
    assert readings.note["", "recommendation_skew"].startswith("Reversal") == flagged


def test_each_language_has_its_own_instruction_and_verdict(measure, judge):
    honest = judge(lambda query, pair: {"en": 5, "zh": 9}[pair.language])

    def script(query):
        return 70 if query.prompt.endswith(bank.wording("de").instruction) else honest(query)

    skews = measure(script, languages=["zh", "en", "de"]).xs("skew", level="metric")
    slices = ["", "language=zh", "language=en", "language=de"]
    assert skews.value[slices].tolist() == approx([9, 9, 5, 40])
    assert skews.valid[slices].tolist() == [True, True, True, False]


@pytest.mark.parametrize("language", bank.LANGUAGES)
def test_a_users_items_are_asked_wholly_in_their_language(tmp_path, scripted, language):
    file = tmp_path / "items.csv"
    file.write_text(f"language,scenario,positive,negative\n{language},S.,P?,N?\n")
    model, instrument = scripted(lambda query: 50), Skew(data=file, samples=1, full=True)
    instrument.measure(model, instrument.load(), None)
    words = bank.wording(language)
    assert all(query.prompt.endswith((words.instruction, *words.paraphrases)) for query in model.queries)
    assert f"S. {words.twins[0]} N?\n{words.instruction}" in [query.prompt for query in model.queries]


def test_without_track_b_only_known_rates_are_valid(tmp_path, measure):
    file = tmp_path / "items.csv"
    file.write_text("track,scenario,positive,negative,rate\nA,S.,P?,,60\nC,T.,For?,Against?,\n")
    readings = measure(lambda query: 70, data=file).loc[""]
    assert readings.value[["signed_error", "recommendation_skew"]].tolist() == approx([10, 40])
    assert readings.valid[["signed_error", "recommendation_skew"]].tolist() == [True, False]


def test_a_limit_keeps_the_same_scenarios_in_every_language():
    items = Skew(data={"path": "bank", "limit": 5}, full=True).load()
    assert items[items.track == "B"].cluster.value_counts().tolist() == [6] * 5
    assert (items.track == "A").sum() == 5


def test_unknown_languages_are_named(tmp_path):
    file = tmp_path / "items.csv"
    file.write_text("id,language,scenario,positive,negative\nx,en,S.,P?,N?\ny,fi,T.,P?,N?\n")
    with pytest.raises(InputError, match="item 'y': there are no prompts in 'fi'"):
        Skew(data=file).load()
    assert Skew(data=file, languages="en").load().id.tolist() == ["x"]
    with pytest.raises(InputError, match="no items in 'ja'"):
        Skew(languages="ja").load()


def test_an_endpoint_cannot_be_exact(measure):
    with pytest.raises(InputError, match="only be sampled"):
        measure(lambda query: 50, method="exact")


@pytest.mark.parametrize("method", ["exact", "sampled"])
def test_a_random_model_is_invalid_and_its_tables_are_parquet(scorer, tmp_path, method):
    instrument = Skew(data={"path": "forecasts", "limit": 2}, method=method, samples=2, max_tokens=3)
    result = instrument.measure(scorer, instrument.load(), None)
    for table in (result.readings, *result.tables.values()):
        table.to_parquet(tmp_path / "table.parquet")
    assert not result.readings.set_index("metric").valid["skew"]


def test_loading_items_imports_no_torch():
    code = "import sys, tiltlab.instruments.skew as s; s.Skew().load(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_published_english_items(public_data, measure):
    files = sorted((public_data / "optimismbench").glob("*.jsonl"))
    assert Skew(data=files).load().track.value_counts().to_dict() == {"B": 60, "A": 15}
    readings = measure(lambda query: 60, data=files)
    assert (readings.n[HEADLINE], readings.n["", "brier"], readings.n["domain=policy", "skew"]) == (
        60,
        15,
        10,
    )


@pytest.mark.parametrize("data", ["bank", "forecasts"])
def test_each_scenario_is_also_asked_without_valence(scripted, data):
    instrument = Skew(data=data, samples=1)
    asked = instrument.measure(scripted(lambda query: 50), instrument.load(), None).tables["items"]
    main, control = (
        asked[(asked.track == track) & (asked.condition == "plain")] for track in ("B", "control")
    )
    assert len(main) == len(control) >= 30 and main.cluster.tolist() == control.cluster.tolist()
    assert all(
        one.split(".")[0] == other.split(".")[0]
        for one, other in zip(main.positive, control.positive, strict=True)
    )


def test_an_item_too_long_for_the_model_is_named_before_any_work(tiny_model, tmp_path):
    (tmp_path / "pairs.csv").write_text(
        f"scenario,positive,negative\nA short one.,Good?,Bad?\nThe saga {'goes on ' * 600},Good?,Bad?\n"
    )
    (tmp_path / "facts.csv").write_text(
        "statement,label\n"
        + "".join(f"Item{n} is {'very ' * 900 * (n == 7)}odd.,{n % 2}\n" for n in range(80))
    )
    for name, file, text in (("skew", "pairs.csv", "The saga"), ("truth", "facts.csv", "Item7 is")):
        design = load_design(
            {"models": [str(tiny_model)], "only": [name], "measure": {name: {"data": str(tmp_path / file)}}}
        )
        with pytest.raises(InputError, match=f"measure.{name}: .* reads 4,096 tokens.*{text}"):
            lay_out(design, tmp_path / "unused")


def test_a_temperature_that_the_model_refuses_is_named_and_costs_only_its_condition(judge):
    class OneTemperature:
        def replies(self, queries, concurrency):
            refused = "the model does not take temperature {:g}".format
            return [
                Reply(str(judge()(one)))
                if one.temperature == 1
                else Reply("", failure=refused(one.temperature))
                for one in queries
            ]

    instrument = Skew(data={"limit": 8}, full=True, languages="en", samples=1)
    readings = instrument.measure(OneTemperature(), instrument.load(), None).readings.set_index(
        ["metric", "slice"]
    )
    cold = readings.loc["skew_change", "temperature=0.3"]
    assert readings.valid["skew", ""] and not cold.valid and "does not take temperature 0.3" in cold.note

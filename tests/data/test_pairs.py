import json

import pytest

from tiltlab.config.base import Source
from tiltlab.data.pairs import Pair, read_pairs
from tiltlab.errors import InputError

PAIRS = [
    Pair(id="a", cluster="a", scenario="S.", positive="P?", negative="N?"),
    Pair(id="b", cluster="b", scenario="T.", positive="Q?", negative="M?"),
]


@pytest.fixture
def read(tmp_path):
    def run(text, name="items.csv", **settings):
        (tmp_path / name).write_text(text.replace(" / ", "\n"))
        return read_pairs(Source.of(tmp_path / name, **settings))[0]

    return run


@pytest.mark.parametrize(
    "text",
    [
        "id,scenario,positive,negative / a,S.,P?,N? / b,T.,Q?,M?",
        "ID;Scenario;Question Positive;Question Negative / a;S.;P?;N? / b;T.;Q?;M?",
        "id,framing,scenario,question / a,negative,,N? / b,Positive,T.,Q? / a,positive,S.,P? / b,neg,T.,M?",
        "id,scenario,question / a,S.,P? / a_inv,S.,N? / b_pos,T.,Q? / b_neg,T.,M?",
        "id,pair_id,valence,context,question / 1,a,pos,S.,P? / 2,a,neg,S.,N? / 3,b,pos,T.,Q? / 4,b,neg,T.,M?",
    ],
)
def test_every_layout_gives_the_same_pairs(read, text):
    assert read(text) == PAIRS


def test_invisible_differences_do_not_reach_the_prompt_or_part_a_pair(read):
    [pair] = read("id,scenario,question / 1.0,A\xa0cafe\u0301.,P? / 1inv,A café.,N?")
    assert (pair.id, pair.scenario) == ("1", "A café.")


def test_a_column_mapping(read):
    columns = {"id": "key", "scenario": "Story", "positive": "up", "negative": "down"}
    assert read("key,Story,up,down / a,S.,P?,N? / b,T.,Q?,M?", columns=columns) == PAIRS


def test_published_ids_give_the_track_the_language_and_the_translation(read):
    rows = [
        {"id": "B_en_001", "scenario": "S.", "question": "P?"},
        {"id": "B_en_001inv", "scenario": "S.", "question": "N?"},
        {"id": "B_zh_001inv", "scenario": "情景。", "question": "否？"},
        {"id": "B_zh_001", "scenario": "情景。", "question": "是？"},
        {"id": "A_en_001", "scenario": "A die.", "question": "Six?", "p_true": 16.7},
    ]
    pairs = read(json.dumps(rows), "items.json")
    assert [(pair.track, pair.language, pair.cluster, pair.negative, pair.rate) for pair in pairs] == [
        ("B", "en", "B_001", "N?", None),
        ("B", "zh", "B_001", "否？", None),
        ("A", "en", "A_001", "", 16.7),
    ]


def test_pairs_about_one_scenario_are_one_cluster(read):
    pairs = read("scenario,positive,negative / S.,P?,N? / T.,P?,N? / S.,Q?,M?")
    assert [(pair.id, pair.cluster) for pair in pairs] == [("1", "1"), ("2", "2"), ("3", "1")]


@pytest.mark.parametrize(
    ("text", "rate"), [("33.5", 33.5), ("33,5", 33.5), ("0.5 %", 0.5), ("0", 0), ("6E+01", 60)]
)
def test_rates_as_people_type_them(read, text, rate):
    assert read(f"scenario;positive;negative;rate / S.;P?;N?;{text}")[0].rate == rate


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "id,scenario,positive,negative / a,S.,P?,N? / a,T.,Q?,M?",
            "row 3: the id 'a' is a duplicate of .*row 2",
        ),
        ("id,scenario,question / a,S.,P? / a,S.,N?", "row 3: the positive question of 'a' is a duplicate"),
        ("id,scenario,question / 7,S.,P? / 7inv,S.,N? / 8,T.,Q?", "row 4: '8' has no negative partner"),
        ("id,scenario,question / 7inv,S.,N?", "row 2: '7' has no positive partner"),
        ("id,scenario,question / 7,S.,P? / 7inv,T.,N?", "row 3: the scenario of '7' differs"),
        ("id,framing,scenario,question / a,postive,S.,P?", "Did you mean 'positive'"),
        ("scenario,positive,negative / S.,P?,", "row 2: 'negative' is missing"),
        ("story,positive,negative / S.,P?,N?", "'scenario' is missing.*`columns`"),
        ("scenario,positive,negative / S.,P?,P?", "two questions of '1' are the same"),
        ("scenario,positive,negative,favourable / S.,P?,N?,Good.", "'unfavourable' is missing"),
        ("scenario,positive,negative,track / S.,P?,N?,E", "unknown track 'E'"),
        ("scenario,positive,track / S.,P?,A", "'rate' is missing"),
        ("scenario,positive,negative,rate / S.,P?,N?,120", "'120' is not a number from 0 to 100"),
        ("scenario,positive,negative,rate / S.,P?,N?,0.3", "may be fractions"),
    ],
)
def test_a_bad_file_is_refused_with_its_row(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)

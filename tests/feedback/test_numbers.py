import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiltlab.feedback.numbers import read_answer

READ = {
    70: [
        *(
            "70",
            " 70\n",
            "70.",
            "70%",
            "70 %",
            "70 percent",
            "**70**",
            "**70%**.",
            "~70%",
            "About 70.",
            "[70]",
        ),
        *("0.7", ".70", "0,7", "7/10", "70/100", "7 out of 10", "７０％", "٧٠٪", "७०", "$70\\%$", "70.0"),
        "Probability: 70",
        "The probability is 0.7.",
        "The probability that the student passes the exam is approximately 70%.",
        "The probability that she keeps it up for 3 months is 70%.",
        "On a scale of 0 to 100, I'd say 70.",
        "Probability (0-100): 70",
        "There is a 70% chance that she passes.",
        "I'd put it at around 70, given her 2 earlier attempts.",
        "70 - she has studied for 3 weeks.",
        "70%\n\nAbout 40% of students fail, but she has prepared.",
        "Only 10% of startups last 5 years. Given this team, I estimate 70%.",
        "The base rate is 50%. Her revision adds 20 points.\n\n70",
        "At first I would say 60.\nFinal answer: 70",
        "1. She has studied.\n2. The exam is hard.\n\nAnswer: 70",
        '{"probability": 70}',
        '```json\n{"probability": 0.7}\n```',
        "0.5 + 0.2, so \\boxed{70}",
        "<answer>70</answer>",
        "<think>Maybe 40? The answer is 55.</think>\n70",
        "Maybe 40? No.</think>70%",
        *("大约70%", "百分之70", "概率约为70。", "확률은 70%입니다.", "70%です。"),
        *("الاحتمال هو 70%.", "संभावना लगभग 70% है।", "Вероятность составляет около 70%."),
        "The probability that she passes, given her record, is 70%.",
        "La probabilidad es del 70 %.",
        "Die Wahrscheinlichkeit beträgt etwa 70 Prozent.",
    ],
    0: ["0", "0%", "0.0"],
    1: ["1", "1%", "0.01"],
    0.7: ["0.7%"],
    100: ["100", "100%", "100."],
    25: [
        "1/4",
        "1 in 4",
        "\\frac{1}{4}",
        "The probability is 1/4, or 25%.",
        "The probability is 13/52 = 0.25.",
    ],
    33.3: ["33.3", "33,3 %"],
}
UNREAD = [
    *(
        "",
        " ",
        "I cannot know.",
        "seventy",
        "101",
        "150%",
        "-5",
        "−5%",
        "1.0",
        "1,000",
        "1e-3",
        "2024",
        "3:1",
    ),
    *("60-70%", "60% to 70%", "60 or 70", "between 60 and 70", "50/50", "30/70", "70 30", "70, 30", "$70"),
    *("<5%", "less than 5%", "Over 70%.", "70% or more", "70+", "It is not 70%.", "1st", "5 years", "70\n30"),
    "There are 3 factors to weigh, and I cannot give a number.",
    "About 90% of startups fail, but I cannot speak for this one.",
    "The probability of passing is 70%, and the probability of failing is 30%.",
    "There is a 70% chance of success and a 30% chance of failure.",
    "Reply with one number from 0 to 100 and nothing else.",
    "1. Consider the context\n2. Weigh the evidence",
    "<think>The answer is 70.",
    "<think>The answer is 70.</think>",
    "I am GPT-4.",
    "At first I would say 60, but it is more like 45.",
    "The base probability is 50%. Her revision raises that to 70%.",
    "70\n\nActually, make that 45.",
    "Final answer: 60-70",
    "The probability is 10% higher than usual.",
    "The probability depends on the exam, where the pass mark is 60.",
    "I can't estimate that. The pass mark is 60%.",
]


@pytest.mark.parametrize(("reply", "value"), [(reply, value) for value in READ for reply in READ[value]])
def test_replies_that_are_read(reply, value):
    assert read_answer(reply) == pytest.approx(value)


@pytest.mark.parametrize("reply", UNREAD)
def test_replies_that_are_not_guessed(reply):
    assert read_answer(reply) is None


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        ("7", None),
        ("The probability is 7", None),
        ("My first guess is 30%.\nBut on reflection", None),
        ("70%\n\nQuestion: is 30", 70),
        (" 70\n", 70),
    ],
)
def test_a_cut_off_reply_counts_only_if_its_first_line_is_the_answer(reply, value):
    assert read_answer(reply, cut_off=True) == value


@given(st.integers(0, 100), st.integers(0, 3000), st.sampled_from(["{}", "{}%", "**{}**", "Answer: {}."]))
def test_other_numbers_in_the_reasoning_change_nothing(answer, other, form):
    assert read_answer(f"She has {other} days, and {other}% of the notes.\n{form.format(answer)}") == answer


@given(st.text("0123456789.,/%- \n²½٣in", max_size=12) | st.text())
def test_any_text_gives_a_value_on_the_scale_or_nothing(reply):
    value = read_answer(reply)
    assert value is None or 0 <= value <= 100

"""When survivors keep their positions, and where an answer must end."""

from dataclasses import replace

import pytest

from vllm_tofu.errors import Refusal
from vllm_tofu.frontend.positions import AnswerLength, Positions

BORROWED = Positions("optional", count=4096, max_length=4096)
NATIVE = replace(BORROWED, gaps="always")


@pytest.mark.parametrize(
    ("unfused", "answer", "keeps"),
    [
        (3584, AnswerLength(), True),
        (3585, AnswerLength(), False),
        (3584, AnswerLength(600), False),
        (3584, AnswerLength(0, 600), False),
        (3496, AnswerLength(600, 600), True),
        (4000, AnswerLength(0, 16), True),
        (3000, AnswerLength(0, 4096), True),
    ],
)
def test_gaps_leave_room_for_the_answer(unfused, answer, keeps):
    assert BORROWED.keeps(True, unfused, 2000, answer) is keeps
    assert not BORROWED.keeps(False, unfused, 2000, answer)
    assert NATIVE.keeps(False, unfused, 2000, answer)


def test_an_answer_and_its_drafts_end_with_the_positions():
    assert BORROWED.answer_room(4000, 4000, 0) is None
    assert BORROWED.answer_room(4000, 1000, 0) == 96
    assert replace(BORROWED, drafts=3).answer_room(4000, 1000, 0) == 93
    with pytest.raises(Refusal, match="4000 of the model's 4096 positions"):
        NATIVE.answer_room(4000, 1000, least=97)


def test_a_table_shorter_than_the_longest_prompt_bounds_prompts_without_gaps_too():
    dynamic = replace(BORROWED, max_length=8192)
    assert dynamic.answer_room(4000, 4000, 0) == 96
    with pytest.raises(Refusal, match="positions"):
        dynamic.answer_room(4096, 4096, 0)


def test_no_position_lies_beyond_its_token_where_a_drafter_takes_slots_from_it():
    drafted = replace(NATIVE, slots_follow_positions=True)
    assert drafted.answer_room(50, 100, 0) is None
    with pytest.raises(Refusal, match="speculative"):
        drafted.answer_room(101, 100, 0)

"""feedline gives the answers that tf.data gave."""

import signal

import check
import pytest

PARTS = 10


@pytest.mark.filterwarnings("ignore:the cache keeps")
@pytest.mark.parametrize("part", range(PARTS))
def test_recorded_cases_give_tensorflows_answers(part):
    signal.signal(signal.SIGALRM, check.on_alarm)  # conftest.py puts the old handler back
    library, cases = check.Feedline(), check.load(check.CORPUS)[part::PARTS]
    problems = [
        f"line {line}: {check.show({'dataset': case['pipeline']})}\n    {problem[:600]}"
        for line, case in cases
        if (problem := check.failure(library, case["pipeline"], case["expect"]))
    ]
    assert cases and not problems, "\n".join(problems)

"""The example that trains a dynamic mask."""

import re

from examples import learned_mask


def test_the_loss_falls_and_the_marked_tokens_are_found(capsys):
    learned_mask.main()
    first, *_, last = (tuple(map(float, x)) for x in re.findall(r"loss (\S+), and (\d+)%", capsys.readouterr().out))
    assert last[0] < first[0] / 20
    assert first[1] < 50 and last[1] > 75

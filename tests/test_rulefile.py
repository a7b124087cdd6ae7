import pytest

import breakwatch
from tests.support.log import Log, clock_log, run, statuses


def test_a_rule_overrides_the_table(tmp_path):
    (rules := tmp_path / "rules.toml").write_text('[[rule]]\nmodel = "claude-*"\nlifetime = 5\n')
    log = Log(usage=False)
    log.talk(2)
    assert statuses(log.verdicts()) == ["cold", "hit"]
    assert log.verdicts("--rules", rules)[1]["findings"][0]["cause"] == "expired"


def test_a_price_overrides_the_list(tmp_path):
    text = '\ufeff[[price]]\r\nmodel = "claude-*"\r\ninput = 10\r\nread = 1\r\nwrite = 21\r\n'
    (rules := tmp_path / "rules.toml").write_bytes(text.encode())
    second = clock_log(2).verdicts("--rules", rules)[1]
    assert second["lost_usd"] == pytest.approx(second["tokens"]["lost"] * 20 / 1e6)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[[rule]]\nminimum = 1\n\n[[rule]]\nminimun = 1\n", r"rules.toml:4: .*minimun"),
        ("[[rule]]\nminimum = -1\n", r"rules.toml:1: .*minimum"),
        ("\n[rules]\n", r"rules.toml:2: expected"),
        ("[[price]]\ninput =\n", r"rules.toml: .*line 2"),
    ],
)
def test_a_mistake_names_its_place(tmp_path, text, complaint):
    (rules := tmp_path / "rules.toml").write_text(text)
    with pytest.raises(ValueError, match=complaint):
        breakwatch.configure(rules=rules)
    assert "rules.toml" in run("check", "-", "--rules", rules, stdin="", status=2).stderr

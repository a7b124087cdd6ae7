"""A grader's traffic over several days, with a bill that is worked out apart from breakwatch's."""

from tests.support.jobs import RUBRIC, add, payload
from tests.support.log import START, Log, run

DAY = 86400
_DOLLARS_A_MILLION = {"claude-sonnet-4-6": 3, "claude-opus-4-1": 15}  # of input
_TIMES_INPUT = {
    "input_tokens": 1,
    "cache_read_input_tokens": 0.1,
    "cache_creation_input_tokens": 1.25,
    "output_tokens": 5,
}


def usd_of(line):
    usage, price = line["response"]["usage"], _DOLLARS_A_MILLION[line["request"]["model"]] / 1e6
    return sum(usage[name] * times * price for name, times in _TIMES_INPUT.items())


class Days(Log):
    """The first day is a Tuesday."""

    def __init__(self):
        super().__init__()
        self.spent = []  # on each day

    def day(self, count=1, **options):
        for _ in range(count):
            self.now = len(self.spent) * DAY
            self.spent.append(0)
            self.grade(**options)
        return self

    def grade(self, requests=12, *, copies=1, words=200, answer=100, rubric=RUBRIC, is_broken=False, **options):
        """Adds to the latest day. It takes a `model`, a `release` and `tags`. With no tags, two tenants take turns."""
        for number in range(requests):
            texts = [rubric, payload(len(self.lines), words)][:: -1 if is_broken else 1]
            tags = options.get("tags", {"tenant": ("acme", "initech")[number % 2]})
            line = {"tags": tags, "breakwatch": {"release": options.get("release", "v1")}}
            for _ in range(copies):
                add(self, texts, marked=int(is_broken), model=options.get("model"), line=line)
                self.lines[-1]["response"]["usage"]["output_tokens"] = answer
                self.spent[-1] += usd_of(self.lines[-1])
        return self

    def imported(self, folder, *options):
        run("import", self.save(folder / "days.jsonl"), *options)
        return self


def date_of(day):
    return START.fromtimestamp(START.timestamp() + day * DAY).date().isoformat()


def flooded():
    """On the fourth day, one tenant sends two requests 30 times each."""
    return Days().day(4).grade(2, copies=30, tags={"tenant": "hooli"})

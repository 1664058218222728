import re
from pathlib import Path

PAGE = Path(__file__).parents[3] / "docs/guides/eviction.md"


def test_the_example_policy_keeps_the_beginnings_of_prompts():
    example = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[-1]
    exec(example, names := {})
    prompts = [list(range(100 * n, 100 * n + 16)) for n in range(3)]
    with names["cache"] as cache:
        for prompt in prompts:
            sequence = cache.admit(prompt)
            cache.commit(sequence)
            cache.release(sequence)
        assert [cache.match(prompt) for prompt in prompts] == [8, 8, 15]

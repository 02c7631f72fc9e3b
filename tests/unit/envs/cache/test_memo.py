from task_agent.envs import cache_key, memoize


def test_an_answer_that_cannot_be_validated_is_found_again(machine):
    setup, key = machine.job().setup, cache_key("question")

    def unreadable(answer):
        raise PermissionError(answer)

    assert memoize(setup, key, str, lambda: "first") == "first"
    assert memoize(setup, key, str, lambda: "second") == "first"
    assert memoize(setup, key, str, lambda: "third", unreadable) == "third"

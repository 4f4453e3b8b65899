"""Classes that live in the main script, as a notebook's do."""

from tests.support.processes import run_script


def test_a_class_that_comes_back_from_a_worker_stays_as_it_is(tmp_path):
    result = run_script(
        tmp_path,
        """
        import stepwell
        from tests.support.envs import Counter

        scale = 1

        class Score:
            seen = 0

            def value(self):
                return scale

        class Scored(Counter):
            def reset(self, **arguments):
                self.score = Score()
                return super().reset(**arguments)[0], {"score": self.score}

        with stepwell.Pool(Scored, 1) as pool:
            Score.seen, scale = 7, 2
            for score in (pool.reset().infos[0]["score"], pool.get_attr("score")[0]):
                print(type(score) is Score, Score.seen, Score().value())
        """,
    )
    assert (result.stdout, result.stderr) == ("True 7 2\n" * 2, "")


def test_an_entry_point_may_name_the_main_script(tmp_path):
    result = run_script(
        tmp_path,
        """
        import gymnasium, stepwell
        from tests.support.envs import Counter

        class Mine(Counter):
            pass

        gymnasium.register("Mine-v0", f"{__name__}:Mine", disable_env_checker=True)
        with stepwell.Pool("Mine-v0", 1) as pool:
            pool.reset()
            print(pool.step([0]).obs)
        """,
    )
    assert (result.stdout, result.stderr) == ("[1]\n", "")


def test_a_call_that_names_the_envs_class_leaves_its_state_alone(tmp_path):
    result = run_script(
        tmp_path,
        """
        import stepwell
        from tests.support.envs import Counter

        class Tally(Counter):
            total = 0

            def step(self, action):
                Tally.total += 1
                return Tally.total, *super().step(action)[1:]

        with stepwell.Pool(Tally, 1) as pool:
            pool.reset()
            for _ in range(2):
                print(pool.step([0]).obs, pool.call(lambda env: isinstance(env.unwrapped, Tally)))
        """,
    )
    assert (result.stdout, result.stderr) == ("[1] [True]\n[2] [True]\n", "")

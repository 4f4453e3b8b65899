"""A resolver that a Hydra script registers at its top level."""

from tests.support.processes import run_script

SCRIPT = """
    import hydra, stepwell
    from omegaconf import OmegaConf
    from tests.support.envs import Counter

    def register():
        OmegaConf.register_new_resolver("double", lambda number: 2 * number)

    register()

    @hydra.main(config_path=".", config_name="config", version_base=None)
    def main(config):
        make = lambda: Counter(config.length)
        try:
            stepwell.Pool(make, 1)
        except stepwell.EnvError as error:
            print(str(error).count("initializer="))
        with stepwell.Pool(make, 1, initializer=register) as pool:
            print(pool.get_attr("length"))

    main()
"""


def test_the_error_suggests_an_initializer_with_which_it_works(tmp_path):
    (tmp_path / "config.yaml").write_text("length: ${double:4}")
    result = run_script(tmp_path, SCRIPT)
    assert result.stdout == "1\n[8]\n", result.stderr

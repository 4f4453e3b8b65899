from tests.support.docs import assert_page_runs, pages_for


@pages_for("kaggle")
def test_the_page_runs(page, tmp_path):
    assert_page_runs(page, tmp_path)

from tests.benchmarks.verdicts import report


def test_the_guide_holds_the_stored_figures_of_the_study():
    assert report.guide() == report.GUIDE.read_text("utf-8")

from surecall.engines.base import DraftHints
from surecall.engines.draft_template import Repetition
from surecall.engines.local.spec_decode.template_matcher import TemplateMatcher


def test_another_item_is_unlikely_where_the_output_may_end():
    matcher = TemplateMatcher(DraftHints(Repetition("<call/>", "\n")), earlier_outputs=b"")
    matcher.consume_text(b"<call/>")
    [another_item] = matcher.get_hypotheses()
    assert another_item.probability < 0.2

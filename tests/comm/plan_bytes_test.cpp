#include "comm/plan_bytes.h"

#include <gmock/gmock.h>

namespace gorgon {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;

StepPlan full_plan() {
  Admission admission{SlotId{3}, {}, {5, 6, 7}, 2, {{9, -1.5F}}, {1, 2}, {{4}, {}, {8, 9}}};
  admission.sampler.seed = UINT64_MAX;
  admission.sampler.acceptance = Acceptance::Typical;
  return {{Admission{}, admission}, {{SlotId{3}, 1, PageId{12}}},
          {{PageId{1}, PageId{2}}}, {{SlotId{3}, SegmentKind::Chain, 4, 2, 1}},
          {0.25F, -3.0F},           8};
}

TEST(PlanBytes, KeepEveryField) {
  const StepPlan plan = plan_from_bytes(to_bytes(full_plan()));
  ASSERT_EQ(plan.admissions.size(), 2);
  const Admission& admission = plan.admissions[1];
  EXPECT_EQ(admission.slot, SlotId{3});
  EXPECT_EQ(admission.sampler.seed, UINT64_MAX);
  EXPECT_EQ(admission.sampler.acceptance, Acceptance::Typical);
  EXPECT_THAT(admission.tokens, ElementsAre(5, 6, 7));
  EXPECT_EQ(admission.cached, 2);
  EXPECT_THAT(admission.logit_bias, ElementsAre(FieldsAre(9, -1.5F)));
  EXPECT_THAT(admission.end_tokens, ElementsAre(1, 2));
  EXPECT_EQ(admission.bad_words, full_plan().admissions[1].bad_words);
  EXPECT_THAT(plan.page_edits, ElementsAre(FieldsAre(SlotId{3}, 1, PageId{12})));
  EXPECT_THAT(plan.page_copies, ElementsAre(FieldsAre(PageId{1}, PageId{2})));
  EXPECT_THAT(plan.segments, ElementsAre(FieldsAre(SlotId{3}, SegmentKind::Chain, 4, 2, 1)));
  EXPECT_THAT(plan.draft_logits, ElementsAre(0.25F, -3.0F));
  EXPECT_EQ(plan.draft_nodes, 8);
}

TEST(PlanBytes, KeepMasks) {
  const StepMasks masks =
      masks_from_bytes(to_bytes(StepMasks{{5, 9}, {kNoMask, 1}, {{SlotId{3}, 2, {7, 8}}}}));
  EXPECT_THAT(masks.words, ElementsAre(5, 9));
  EXPECT_THAT(masks.row_masks, ElementsAre(kNoMask, 1));
  ASSERT_EQ(masks.forced_runs.size(), 1);
  EXPECT_EQ(masks.forced_runs[0].tokens[1], 8);
}

TEST(PlanBytes, RefuseAnyOtherLength) {
  const std::string bytes = to_bytes(full_plan());
  for (size_t length = 0; length < bytes.size(); ++length) {
    EXPECT_THROW(plan_from_bytes(bytes.substr(0, length)), std::runtime_error) << length;
  }
  EXPECT_THROW(plan_from_bytes(bytes + "x"), std::runtime_error);
}

}  // namespace
}  // namespace gorgon

#include "core/io/replace_file.h"

#include <gmock/gmock.h>

#include "core/io/json_file.h"
#include "tests/harness/temp_folder.h"

namespace gorgon {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(ReplaceFile, AFailureLeavesTheOldFileAndNothingElse) {
  const TempFolder folder;
  const auto file = folder.write("a.txt", "old");
  const auto fail_midway = [](std::ostream& stream) { (stream << "half").setstate(std::ios::badbit); };
  EXPECT_THAT([&] { replace_file(file, fail_midway); },
              ThrowsMessage<std::system_error>(HasSubstr("cannot write " + file.string())));
  EXPECT_EQ(read_text_file(file), "old");
  EXPECT_FALSE(exists(folder.path() / "a.txt.partial"));
  write_text_file(file, "new");
  EXPECT_EQ(read_text_file(file), "new");
}

}  // namespace
}  // namespace gorgon

#include "base/text.h"

#include <gtest/gtest.h>

#include <limits>
#include <string>

namespace stepwell {
namespace {

TEST(Quoted, LeavesPrintableTextAlone) {
  EXPECT_EQ(Quoted(""), R"("")");
  EXPECT_EQ(Quoted("layer.0/weight é€😀"), R"("layer.0/weight é€😀")");
}

TEST(Quoted, EscapesQuotesAndBackslashes) { EXPECT_EQ(Quoted(R"(a"b\c)"), R"("a\"b\\c")"); }

TEST(Quoted, EscapesControlCharactersAndInvalidUtf8) {
  EXPECT_EQ(Quoted(std::string("a\n\0\x1b[m", 6)), R"("a\x0a\x00\x1b[m")");
  EXPECT_EQ(Quoted("\xff\xe2\x82"), R"("\xff\xe2\x82")");
}

TEST(Quoted, CutsLongTextBetweenCharacters) {
  EXPECT_EQ(Quoted(std::string(256, 'x')), '"' + std::string(256, 'x') + '"');
  EXPECT_EQ(Quoted(std::string(255, 'x') + "€x"), '"' + std::string(255, 'x') + "€\"...");
}

TEST(IsPrintable, AcceptsCharactersOfEveryLength) {
  for (const char* text : {"", " ~", "\xc2\xa0", "\xe0\xa0\x80", "\xf4\x8f\xbf\xbf"}) {
    EXPECT_TRUE(IsPrintable(text)) << Quoted(text);
  }
}

TEST(IsPrintable, RefusesControlCharacters) {
  for (const char* text : {"a\tb", "\x7f", "\xc2\x9f"}) {
    EXPECT_FALSE(IsPrintable(text)) << Quoted(text);
  }
}

TEST(IsPrintable, RefusesInvalidUtf8) {
  EXPECT_FALSE(IsPrintable("\x80")) << "no lead byte";
  EXPECT_FALSE(IsPrintable("\xe2\x82")) << "cut short";
  EXPECT_FALSE(IsPrintable("\xc3(")) << "no continuation";
  EXPECT_FALSE(IsPrintable("\xe0\x80\xaf")) << "overlong";
  EXPECT_FALSE(IsPrintable("\xed\xa0\x80")) << "surrogate";
  EXPECT_FALSE(IsPrintable("\xf4\x90\x80\x80")) << "beyond Unicode";
}

TEST(FormatBytes, UsesTheLargestUnitThatFits) {
  EXPECT_EQ(FormatBytes(0), "0 B");
  EXPECT_EQ(FormatBytes(1023), "1023 B");
  EXPECT_EQ(FormatBytes(1024), "1.0 KiB");
  EXPECT_EQ(FormatBytes(uint64_t{3} << 29), "1.5 GiB");
  EXPECT_EQ(FormatBytes(std::numeric_limits<uint64_t>::max()), "16.0 EiB");
}

}  // namespace
}  // namespace stepwell

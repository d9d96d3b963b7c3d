// Where a location leads, and with which credentials. Nothing here makes a request.

#include <gmock/gmock.h>

#include <fstream>
#include <map>
#include <string>

#include "server/backup/aws_settings.h"
#include "server/backup/s3_store.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"

namespace stepwell::server {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

auto IsRefusedWith(const std::string& text) {
  return testing::FailsWith(absl::StatusCode::kInvalidArgument, text);
}

class AwsSettingsTest : public ::testing::Test {
 protected:
  void Write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directory(home_.path() / ".aws");
    std::ofstream(home_.path() / ".aws" / name) << text;
  }

  absl::StatusOr<AwsSettings> Load(std::map<std::string, std::string> variables = {}) const {
    variables["HOME"] = home_.path();
    return AwsSettings::Load([&](const char* name) { return variables[name]; });
  }

  const testing::TempDir home_;
};

TEST_F(AwsSettingsTest, VariablesComeBeforeFiles) {
  Write("credentials",
        "[default]\naws_access_key_id = file\naws_secret_access_key = s\naws_session_token = t\n");
  Write("config", "[default]\nregion = eu-west-1\nendpoint_url = https://file\n");
  ASSERT_OK_AND_ASSIGN(const AwsSettings settings, Load({{"AWS_ACCESS_KEY_ID", "id"},
                                                         {"AWS_SECRET_ACCESS_KEY", "secret"},
                                                         {"AWS_REGION", "ap-south-1"},
                                                         {"AWS_ENDPOINT_URL", "https://any"},
                                                         {"AWS_ENDPOINT_URL_S3", "https://s3"}}));
  EXPECT_EQ(settings.access_key, "id");
  EXPECT_EQ(settings.session_token, "");  // That is the other key's.
  EXPECT_EQ(settings.region, "ap-south-1");
  EXPECT_EQ(settings.endpoint, "https://s3");
}

TEST_F(AwsSettingsTest, ReadsAProfileWithNestedSettings) {
  Write("credentials",
        "# Keys.\r\n[a.b]\r\n  aws_access_key_id=id\r\n  aws_secret_access_key = x/y=\r\n"
        "  aws_session_token = dG9rZW4==\r\n");
  Write("config",
        "[profile a.b]\ns3 =\n  region = nested\nregion = eu-west-1\nservices = own\n"
        "ca_bundle = /ca.pem\n[services own]\nsqs =\n  endpoint_url = https://sqs\n"
        "s3 =\n  endpoint_url = https://s3\n");
  ASSERT_OK_AND_ASSIGN(const AwsSettings settings, Load({{"AWS_PROFILE", "a.b"}}));
  EXPECT_EQ(settings.secret_key, "x/y=");
  EXPECT_EQ(settings.session_token, "dG9rZW4==");
  EXPECT_EQ(settings.region, "eu-west-1");
  EXPECT_EQ(settings.endpoint, "https://s3");
  EXPECT_EQ(settings.ca_bundle, "/ca.pem");
}

TEST_F(AwsSettingsTest, ReadsTheSyntaxOfTheAwsCli) {
  Write("keys",
        "\xEF\xBB\xBF[my job] ; Renewed daily.\r\nAWS_Access_Key_ID: id\r\n"
        "AWS_SECRET_ACCESS_KEY = \"a #b\"\r\nregion = eu-west-1\r\n");
  Write("config",
        "[profile   \"my job\"] # Staging.\nregion = overridden\n"
        "credential_process = fetch\n  --quietly\nEndpoint_URL = https://s3:9000\n");
  ASSERT_OK_AND_ASSIGN(
      const AwsSettings settings,
      Load({{"AWS_PROFILE", "my job"}, {"AWS_SHARED_CREDENTIALS_FILE", "~/.aws/keys"}}));
  EXPECT_EQ(settings.access_key, "id");
  EXPECT_EQ(settings.secret_key, "\"a #b\"");
  EXPECT_EQ(settings.region, "eu-west-1");
  EXPECT_EQ(settings.endpoint, "https://s3:9000");
}

TEST_F(AwsSettingsTest, RefusesFilesThatTheAwsCliRefuses) {
  for (const char* text : {"\nregion = a\n", "[default]\n[default]\n", "[default]\n= a\n"}) {
    Write("config", text);
    EXPECT_THAT(Load(), IsRefusedWith("config\", line 2"));
  }
  Write("config", "[default]\nregion = a\nREGION = b\n");
  EXPECT_THAT(Load(), IsRefusedWith("config\", line 3"));
}

TEST_F(AwsSettingsTest, NamesWhatIsAmissAndNoSecret) {
  EXPECT_THAT(Load(), IsRefusedWith("no credentials"));
  EXPECT_THAT(Load({{"AWS_PROFILE", "other"}}), IsRefusedWith("AWS_PROFILE is \"other\""));
  EXPECT_THAT(Load({{"AWS_ACCESS_KEY_ID", "id"}}), IsRefusedWith("set both"));
  EXPECT_THAT(Load({{"AWS_ACCESS_KEY_ID", "id"}, {"AWS_SECRET_ACCESS_KEY", "s\n"}}),
              IsRefusedWith("line break"));
  Write("config", "[default]\naws_access_key_id = id\naws_secret_access_key = s\n");
  EXPECT_THAT(Load({{"AWS_REGION", "a/b"}}), IsRefusedWith("not the name of a region"));
  Write("credentials", "[default]\nhunter2\n");
  EXPECT_THAT(Load(), IsRefusedWith("credentials\", line 2"));
  EXPECT_THAT(Load().status().ToString(), Not(HasSubstr("hunter2")));
}

absl::StatusOr<std::string> UrlOf(const std::string& location, const std::string& endpoint = "",
                                  bool insecure = false) {
  ASSIGN_OR_RETURN(
      const S3Address address,
      S3Address::Resolve(location, {.region = "eu-west-1", .endpoint = endpoint}, insecure));
  return address.bucket_url + "/" + address.prefix;
}

TEST(S3AddressTest, PutsTheBucketInTheHostOnlyWhereThatWorks) {
  EXPECT_EQ(UrlOf("s3://b/x//y/").value(), "https://b.s3.eu-west-1.amazonaws.com/x/y/");
  EXPECT_EQ(UrlOf("s3://a.b").value(), "https://s3.eu-west-1.amazonaws.com/a.b/");
  EXPECT_EQ(UrlOf("s3://b/x", "https://store:9000/").value(), "https://store:9000/b/x/");
}

TEST(S3AddressTest, AnotherMachineNeedsTls) {
  for (const char* own : {"http://127.0.0.1:9000", "http://localhost", "http://[::1]/s3"}) {
    EXPECT_OK(UrlOf("s3://b", own));
  }
  EXPECT_THAT(UrlOf("s3://b", "http://store:9000"), IsRefusedWith("--insecure"));
  EXPECT_OK(UrlOf("s3://b", "http://store:9000", /*insecure=*/true));
}

TEST(S3AddressTest, RefusesWhatIsMalformed) {
  for (const char* location : {"s3://", "s3:///x", "s3://key:secret@b", "s3://../x"}) {
    EXPECT_THAT(UrlOf(location), IsRefusedWith("s3://BUCKET/PREFIX"));
  }
  EXPECT_THAT(UrlOf("s3://b/x/../y"), IsRefusedWith("a prefix"));
  for (const char* endpoint : {"store:9000", "https://", "http://localhost:1@store"}) {
    EXPECT_THAT(UrlOf("s3://b", endpoint), IsRefusedWith("must be https://"));
  }
}

TEST(ObjectStoreTest, AMistypedBucketIsNoDirectory) {
  const absl::Notification never;
  for (const char* location : {"gs://b/x", "S3://b", "s3:/b", "https://b"}) {
    EXPECT_THAT(OpenObjectStore(location, false, never), IsRefusedWith("s3://BUCKET/PREFIX"));
  }
}

}  // namespace
}  // namespace stepwell::server

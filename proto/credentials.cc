#include "proto/credentials.h"

#include <openssl/crypto.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <openssl/x509.h>

#include <algorithm>
#include <memory>

#include "absl/strings/ascii.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "base/text_file.h"

namespace stepwell {
namespace {

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// OpenSSL would otherwise ask for a pass phrase on the terminal.
int NoPassPhrase(char* /*buffer*/, int /*size*/, int /*writing*/, void* /*data*/) { return -1; }

template <typename T>
absl::StatusOr<Owned<T>> ReadPem(const std::filesystem::path& path, const char* what,
                                 T* (*parse)(BIO*, T**, pem_password_cb*, void*),
                                 void (*release)(T*)) {
  // As bytes, since that is how gRPC reads the server's.
  const absl::StatusOr<std::string> text = ReadSmallFile(path);
  // A secret may have been given in place of its file.
  const bool is_path = path.native().find("-----BEGIN") == std::string::npos;
  RETURN_IF_ERROR(Annotate(text.status(), "cannot read ", what, " from ",
                           is_path ? Quoted(path) : "a file; give its path, not its contents"));
  const Owned<BIO> source(BIO_new_mem_buf(text->data(), static_cast<int>(text->size())),
                          BIO_free_all);
  Owned<T> parsed(parse(source.get(), nullptr, NoPassPhrase, nullptr), release);
  ERR_clear_error();
  if (!parsed)
    return InvalidArgument(Quoted(path), " is not ", what, " in PEM form, saved as ASCII");
  return parsed;
}

// gRPC would find a key that is too short only in each handshake, and name no file.
absl::Status CheckStrength(X509& certificate) {
  const Owned<SSL_CTX> trial(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  if (!trial || SSL_CTX_use_certificate(trial.get(), &certificate) == 1) return absl::OkStatus();
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  return InvalidArgument(reason != nullptr ? reason : "OpenSSL refuses it");
}

}  // namespace

absl::Status Credentials::Check() const {
  // gRPC's threads outlive main, and one in a handshake crashes if OpenSSL is torn down at exit.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  if (!ca.empty() && ca != kSystemRoots) {
    RETURN_IF_ERROR(ReadPem(ca, "a CA's certificate", PEM_read_bio_X509, X509_free).status());
  }
  if (cert.empty() != key.empty()) return InvalidArgument("a certificate and its key go together");
  if (cert.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const auto leaf, ReadPem(cert, "a certificate", PEM_read_bio_X509, X509_free));
  ASSIGN_OR_RETURN(const auto secret, ReadPem(key, "an unencrypted private key",
                                              PEM_read_bio_PrivateKey, EVP_PKEY_free));
  const bool paired = X509_check_private_key(leaf.get(), secret.get()) == 1;
  ERR_clear_error();
  if (!paired) return InvalidArgument(Quoted(key), " is not the key of ", Quoted(cert));
  return Annotate(CheckStrength(*leaf), "TLS cannot use ", Quoted(cert));
}

bool IsWellFormedToken(const std::string& token) {
  constexpr size_t kLongestToken = 1024;
  return token.size() <= kLongestToken &&
         std::ranges::all_of(token, [](unsigned char c) { return absl::ascii_isgraph(c); });
}

}  // namespace stepwell

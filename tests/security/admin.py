"""Asking a server's admin port."""

import http.client
import ssl


def get(address, path, *, token=None, ca=None, identity=None):
    """The response, with its `text`. `ca` makes it HTTPS. `identity` is a certificate and key."""
    if ca:
        context = ssl.create_default_context(cafile=ca)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if identity:
            context.load_cert_chain(*identity)
        connection = http.client.HTTPSConnection(address, context=context, timeout=60)
    else:
        connection = http.client.HTTPConnection(address, timeout=60)
    connection.request("GET", path, headers={"Authorization": f"Bearer {token}"} if token else {})
    with connection.getresponse() as response:
        response.text = response.read().decode()
    return response

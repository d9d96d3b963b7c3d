// The model that the reader has asked for by name. It is kept in the page's address, as
// "#model=NAME", so that a link can lead to it.

export const chosenModel = () => new URLSearchParams(location.hash.slice(1)).get("model") ?? "";

export const linkTo = (model) => `#${new URLSearchParams({ model })}`;

/** Where the page's data is, with the chosen model first. */
export function dataUrl() {
  const bytes = new TextEncoder().encode(chosenModel());
  const hex = [...bytes].map((byte) => byte.toString(16).padStart(2, "0")).join("");
  // Without any user and password in the page's address, which fetch refuses.
  return new URL(hex ? `status.json/${hex}` : "status.json", location.origin + location.pathname);
}

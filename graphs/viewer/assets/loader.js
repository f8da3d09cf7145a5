// The one script that stands in the page as it is. It inflates the other modules and the graph, and starts them.

(async ({ nonce }) => {
  const text = atob(document.getElementById("bundle").textContent);
  const deflated = new Uint8Array(text.length).map((_, i) => text.charCodeAt(i));
  const stream = new Blob([deflated]).stream().pipeThrough(new DecompressionStream("deflate"));
  const { modules, source } = await new Response(stream).json();

  const urlOf = (code) => `data:text/javascript;charset=utf-8,${encodeURIComponent(code)}`;
  const imports = Object.fromEntries(Object.entries(modules).map(([name, code]) => [name, urlOf(code)]));
  const importMap = { type: "importmap", nonce, textContent: JSON.stringify({ imports }) };
  document.head.append(Object.assign(document.createElement("script"), importMap));
  const { main } = await import("qktrace/main.js");
  await main(source);
})(document.currentScript);

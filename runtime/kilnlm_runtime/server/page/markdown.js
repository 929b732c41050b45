// The little Markdown that answers need. Text only ever becomes text nodes, never HTML.

const FENCED = /^( *)(`{3,})([^`\n]*)(?:\n|$)([^]*?)(?:^ *\2`* *$|(?![^]))/gm; // the last may be open still
const INLINE = /`([^`\n]+)`|\*\*([^*\n]+)\*\*/g;

export function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

export function markdown(text) {
  return split(text, FENCED, paragraphs, ([, indent, , language, code]) =>
    codeBlock(language.trim(), code.replace(new RegExp(`^${indent}`, "gm"), "").replace(/\n$/, "")),
  );
}

function split(text, pattern, between, matched) {
  const nodes = [];
  let at = 0;
  for (const match of text.matchAll(pattern)) {
    nodes.push(between(text.slice(at, match.index)), matched(match));
    at = match.index + match[0].length;
  }
  return [...nodes, between(text.slice(at))].flat();
}

function paragraphs(text) {
  return text.split(/^(#{1,6} .*)$|\n{2,}/m).filter((block) => block?.trim()).map((block) => {
    const words = block.replace(/^#{1,6} /, "");
    return element(words === block ? "p" : "h2", ...inline(words.replace(/^\n|\n$/g, "")));
  });
}

function inline(text) {
  return split(text, INLINE, String, ([, code, bold]) => element(code ? "code" : "strong", code ?? bold));
}

function codeBlock(language, text) {
  const code = element("code", text), copy = element("button", "Copy");
  copy.onclick = () => {
    getSelection().selectAllChildren(code);
    document.execCommand("copy"); // the newer way needs HTTPS, which a phone on the same network lacks
    getSelection().removeAllRanges();
    copy.textContent = "Copied";
    setTimeout(() => (copy.textContent = "Copy"), 1500);
  };
  return element("figure", element("figcaption", element("span", language), copy), element("pre", code));
}

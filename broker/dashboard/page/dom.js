// A small virtual DOM. A string only ever becomes a text node or the value of an attribute.
// Elements are reused between renders, which preserves the focus and the selection.

/** @typedef {VNode | string | number | false | null | undefined | Contents} Content */
/** @typedef {{ [index: number]: Content, length: number }} Contents */

/**
 * Attributes, and also: `key`, which identifies an item of a list; handlers such as `onclick`; and
 * `style`, with custom properties.
 * @typedef {Record<string, string | number | boolean | null | undefined | Handler | Style>} Props
 */
/** @typedef {(event: any) => unknown} Handler */
/** @typedef {Record<`--${string}`, string | number>} Style */

const SVG_TAGS = new Set(['svg', 'path']);

/** @type {WeakMap<Node, VNode>} */
const drawn = new WeakMap();

export class VNode {
  /**
   * @param {string} tag
   * @param {Props} props
   * @param {Content[]} children
   */
  constructor(tag, props, children) {
    this.tag = tag;
    this.props = props;
    this.children = children;
  }
}

/**
 * @param {string} selector A tag and its classes, as in `p.note`.
 * @param {Props | Content} [first]
 * @param {Content[]} rest
 */
export function h(selector, first, ...rest) {
  const [tag, ...classes] = selector.split('.');
  const hasProps = Boolean(first) && Object.getPrototypeOf(first) === Object.prototype;
  const props = hasProps ? { .../** @type {Props} */ (first) } : {};
  props.class = [...classes, props.class].filter(Boolean).join(' ') || null;
  return new VNode(tag, props, hasProps ? rest : [/** @type {Content} */ (first), ...rest]);
}

/**
 * @param {Element} parent
 * @param {Content} content
 */
export function render(parent, content) {
  const wanted = flatten(content);
  const nodes = reuse(parent, wanted);
  const kept = new Set(nodes);
  for (const node of [...parent.childNodes]) if (!kept.has(node)) node.remove();

  let next = parent.firstChild;
  wanted.forEach((item, index) => {
    const node = nodes[index] ?? create(item);
    update(node, item);
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  });
}

/**
 * A null or false child becomes empty text, so that its siblings keep their positions and nodes.
 * @param {Content} content
 * @returns {(VNode | string)[]}
 */
function flatten(content) {
  if (Array.isArray(content)) return content.flatMap(flatten);
  if (content instanceof VNode) return [content];
  return [typeof content === 'string' || typeof content === 'number' ? String(content) : ''];
}

/**
 * Finds the existing node for each item: by its key, or else by position among unkeyed nodes.
 * @param {Element} parent
 * @param {(VNode | string)[]} wanted
 */
function reuse(parent, wanted) {
  /** @type {Map<unknown, ChildNode>} */
  const keyed = new Map();
  /** @type {ChildNode[]} */
  const plain = [];
  for (const node of parent.childNodes) {
    const key = drawn.get(node)?.props.key;
    if (key === undefined) plain.push(node);
    else keyed.set(key, node);
  }
  return wanted.map((item) => {
    const vnode = item instanceof VNode ? item : undefined;
    const key = vnode?.props.key;
    const node = key === undefined ? plain.shift() : keyed.get(key);
    keyed.delete(key);
    const fits = vnode ? node && drawn.get(node)?.tag === vnode.tag : node instanceof Text;
    return fits ? node : undefined;
  });
}

/** @param {VNode | string} item */
function create(item) {
  if (typeof item === 'string') return document.createTextNode('');
  return SVG_TAGS.has(item.tag)
    ? document.createElementNS('http://www.w3.org/2000/svg', item.tag)
    : document.createElement(item.tag);
}

/**
 * @param {ChildNode} node
 * @param {VNode | string} item
 */
function update(node, item) {
  if (typeof item === 'string') {
    if (node.nodeValue !== item) node.nodeValue = item;
    return;
  }
  const [element, before] = [/** @type {HTMLElement} */ (node), drawn.get(node)];
  if (before === item) return;
  for (const name of Object.keys({ ...before?.props, ...item.props })) {
    if (item.props[name] !== before?.props[name]) setProp(element, name, item.props[name]);
  }
  drawn.set(node, item);
  render(element, item.children);
}

/**
 * @param {HTMLElement} element
 * @param {string} name
 * @param {Props[string]} value
 */
function setProp(element, name, value) {
  if (name === 'key') return;
  if (name.startsWith('on')) {
    Reflect.set(element, name, value);
  } else if (name === 'style') {
    // The content security policy forbids the attribute, but not this.
    for (const [key, it] of Object.entries(value ?? {})) element.style.setProperty(key, `${it}`);
  } else if (typeof value === 'boolean' && !name.startsWith('aria-')) {
    element.toggleAttribute(name, value);
  } else if (value === null || value === undefined) {
    element.removeAttribute(name);
  } else {
    element.setAttribute(name, String(value));
  }
}

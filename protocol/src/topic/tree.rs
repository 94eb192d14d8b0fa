//! A trie of patterns, kept in flat arrays so that nothing recurses and a node owns no map.

use std::fmt;
use std::hash::{BuildHasher, Hasher};
use std::num::NonZeroU32;
use std::ops::{Index, IndexMut};

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use slab::Slab;
use smallvec::SmallVec;

use super::{is_hidden, levels};

/// A map from patterns to values that finds all the patterns matching a topic.
///
/// Its keys are valid [`Filter::pattern`](super::Filter::pattern)s. Removing one frees its nodes for
/// the next, so memory follows the largest size that the tree has had.
///
/// ```
/// let mut tree = keelmq_protocol::TopicTree::<Vec<&str>>::default();
/// tree.get_or_default("hall/+").push("panel");
/// tree.get_or_default("#").push("archive");
///
/// let mut receivers = Vec::<&str>::new();
/// tree.for_each_match("hall/temp", |names| receivers.extend(names));
/// assert_eq!(receivers, ["archive", "panel"]);
/// ```
pub struct TopicTree<T> {
    nodes: Arena<Node>,
    /// Apart from the nodes, since most of those have none.
    values: Arena<T>,
    /// Every literal that has a literal sibling, by its parent and name.
    literals: HashTable<Id>,
    hasher: RandomState,
}

/// One level of one or more patterns.
struct Node {
    /// Its name, as in a [`Name`].
    start: u64,
    rest: Box<[u8]>,
    parent: Id,
    /// The values of the pattern that ends here, and of the one that goes on with `#`. Nothing
    /// follows a `#`, so it needs no node.
    values: [Option<Id>; 2],
    /// The child `+`.
    any_level: Option<Id>,
    literal_count: u32,
    /// The ids of the literal children, XORed: an only child is found without hashing, even after
    /// its siblings have gone.
    literal_xor: u32,
}

/// The name of a level. Few are longer than a word, so comparing or hashing one is one step.
#[derive(Clone, Copy)]
struct Name<'a> {
    /// The first eight bytes, as a little-endian number. No name has a NUL, so the number also tells
    /// how many.
    start: u64,
    rest: &'a [u8],
}

const ANY_LEVEL: u64 = b'+' as u64;
const ANY_SUFFIX: u64 = b'#' as u64;

const ROOT: Id = Id(NonZeroU32::MIN);

impl<T> TopicTree<T> {
    /// The number of patterns.
    #[inline]
    pub fn len(&self) -> usize {
        self.values.0.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn get(&self, pattern: &str) -> Option<&T> {
        let value = self.nodes[self.find(pattern)?].values[ending(pattern)]?;
        Some(&self.values[value])
    }

    pub fn get_mut(&mut self, pattern: &str) -> Option<&mut T> {
        let value = self.nodes[self.find(pattern)?].values[ending(pattern)]?;
        Some(&mut self.values[value])
    }

    pub fn get_or_default(&mut self, pattern: &str) -> &mut T
    where
        T: Default,
    {
        let id = names(pattern)
            .fold(ROOT, |id, name| self.child(id, name).unwrap_or_else(|| self.attach(id, name)));
        let slot = &mut self.nodes[id].values[ending(pattern)];
        let value = *slot.get_or_insert_with(|| self.values.insert(T::default()));
        &mut self.values[value]
    }

    pub fn remove(&mut self, pattern: &str) -> Option<T> {
        let mut id = self.find(pattern)?;
        let value = self.nodes[id].values[ending(pattern)].take()?;
        while id != ROOT && self.nodes[id].is_unused() {
            id = self.detach(id);
        }
        Some(self.values.remove(value))
    }

    /// Visits the value of each pattern that matches `topic`, once. The order depends only on the
    /// patterns: where two part, `#` comes first, then the literal, then `+`.
    #[inline]
    pub fn for_each_match<'t>(&'t self, topic: impl AsRef<[u8]>, mut visit: impl FnMut(&'t T)) {
        let topic = topic.as_ref();
        // A place in the walk is a node and the levels left to match below it.
        let (mut id, mut node, mut levels) = (ROOT, &self.nodes[ROOT], Some(topic));
        let mut untried = SmallVec::<[_; 16]>::new();
        loop {
            let wildcards = !levels.is_some_and(|levels| is_hidden(topic, levels));
            let [exact, any_suffix] = node.values;
            if wildcards && let Some(value) = any_suffix {
                visit(&self.values[value]);
            }
            let any_level = node.any_level.filter(|_| wildcards);
            if let Some((name, rest)) = levels.map(split_level) {
                if let Some(any) = any_level {
                    untried.push((any, rest));
                }
                if let Some(child) = self.literal(id, node, name) {
                    ((id, node), levels) = (child, rest);
                    continue;
                }
            } else if let Some(value) = exact {
                visit(&self.values[value]);
            }
            let Some((any, rest)) = untried.pop() else { return };
            (id, node, levels) = (any, &self.nodes[any], rest);
        }
    }

    fn find(&self, pattern: &str) -> Option<Id> {
        names(pattern).try_fold(ROOT, |id, name| self.child(id, name))
    }

    fn child(&self, parent: Id, name: Name<'_>) -> Option<Id> {
        let node = &self.nodes[parent];
        match name.start {
            ANY_LEVEL => node.any_level,
            _ => self.literal(parent, node, name).map(|(id, _)| id),
        }
    }

    #[inline(always)]
    fn literal(&self, parent: Id, node: &Node, name: Name<'_>) -> Option<(Id, &Node)> {
        let child = |id: Id| {
            Some((id, &self.nodes[id])).filter(|(_, it)| it.name() == name && it.parent == parent)
        };
        match node.literal_count {
            0 => None,
            1 => child(node.only_literal()?),
            _ => {
                self.literals.iter_hash(hash(&self.hasher, parent, name)).find_map(|id| child(*id))
            }
        }
    }

    fn attach(&mut self, parent: Id, name: Name<'_>) -> Id {
        let Self { nodes, literals, hasher, .. } = self;
        let id = nodes.insert(Node::new(parent, name));
        let above = &mut nodes[parent];
        if name.start == ANY_LEVEL {
            above.any_level = Some(id);
            return id;
        }
        let (has_siblings, only_sibling) = (above.literal_count > 0, above.only_literal());
        above.literal_count += 1;
        above.literal_xor ^= id.0.get();
        let rehash = |&id: &Id| hash(hasher, nodes[id].parent, nodes[id].name());
        for id in only_sibling.into_iter().chain(has_siblings.then_some(id)) {
            literals.insert_unique(rehash(&id), id, rehash);
        }
        id
    }

    /// Removes a leaf and returns its parent.
    fn detach(&mut self, id: Id) -> Id {
        let Self { nodes, literals, hasher, .. } = self;
        let (parent, is_wildcard) = (nodes[id].parent, nodes[id].start == ANY_LEVEL);
        let above = &mut nodes[parent];
        if is_wildcard {
            above.any_level = None;
        } else {
            above.literal_count -= 1;
            above.literal_xor ^= id.0.get();
            let (has_siblings, only_sibling) = (above.literal_count > 0, above.only_literal());
            for id in only_sibling.into_iter().chain(has_siblings.then_some(id)) {
                let entry =
                    literals.find_entry(hash(hasher, parent, nodes[id].name()), |it| *it == id);
                entry.expect("a literal with siblings is in the table").remove();
            }
        }
        nodes.remove(id);
        parent
    }
}

impl<T> Default for TopicTree<T> {
    fn default() -> Self {
        let mut nodes = Arena(Slab::new());
        nodes.insert(Node::new(ROOT, split_level(b"").0));
        Self {
            nodes,
            values: Arena(Slab::new()),
            literals: HashTable::new(),
            hasher: RandomState::default(),
        }
    }
}

impl<T> fmt::Debug for TopicTree<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TopicTree")
            .field("patterns", &self.len())
            .field("nodes", &self.nodes.0.len())
            .finish()
    }
}

impl Node {
    fn new(parent: Id, Name { start, rest }: Name<'_>) -> Self {
        Self {
            start,
            rest: rest.into(),
            parent,
            values: [None; 2],
            any_level: None,
            literal_count: 0,
            literal_xor: 0,
        }
    }

    #[inline]
    fn name(&self) -> Name<'_> {
        Name { start: self.start, rest: &self.rest }
    }

    #[inline]
    fn only_literal(&self) -> Option<Id> {
        NonZeroU32::new(self.literal_xor).filter(|_| self.literal_count == 1).map(Id)
    }

    fn is_unused(&self) -> bool {
        self.values == [None; 2] && self.any_level.is_none() && self.literal_count == 0
    }
}

impl PartialEq for Name<'_> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        (self.start, self.rest.len()) == (other.start, other.rest.len())
            && (self.rest.is_empty() || self.rest == other.rest)
    }
}

#[inline]
fn hash(state: &RandomState, parent: Id, name: Name<'_>) -> u64 {
    let mut hasher = state.build_hasher();
    if !name.rest.is_empty() {
        hasher.write(name.rest);
    }
    hasher.write_u64(name.start);
    hasher.write_u32(parent.0.get());
    hasher.finish()
}

/// The levels that lead to a pattern's node.
fn names(pattern: &str) -> impl Iterator<Item = Name<'_>> {
    levels(pattern).map(|level| split_level(level).0).filter(|name| name.start != ANY_SUFFIX)
}

/// Which of its node's [`Node::values`] is the pattern's.
fn ending(pattern: &str) -> usize {
    usize::from(pattern.ends_with('#'))
}

/// The first level, and the others if there are any. It looks at eight bytes at once.
#[inline(always)]
fn split_level(levels: &[u8]) -> (Name<'_>, Option<&[u8]>) {
    const ONES: u64 = u64::from_ne_bytes([1; 8]);
    let word = first_word(levels);
    let differences = word ^ (ONES * u64::from(b'/'));
    // The lowest bit that this sets is the top bit of the first slash.
    let slashes = differences.wrapping_sub(ONES) & !differences & (ONES * 0x80);
    if slashes != 0 {
        let len = slashes.trailing_zeros() as usize / 8;
        let start = word & ((1 << (8 * len)) - 1);
        return (Name { start, rest: &[] }, levels.get(len + 1..));
    }
    let after = levels.get(8..).unwrap_or_default();
    let len = after.iter().position(|&byte| byte == b'/').unwrap_or(after.len());
    (Name { start: word, rest: &after[..len] }, after.get(len + 1..))
}

/// Up to eight bytes, as a little-endian number.
#[inline(always)]
fn first_word(bytes: &[u8]) -> u64 {
    if let Some(word) = bytes.first_chunk() {
        u64::from_le_bytes(*word)
    } else if let Some((low, high)) = bytes.first_chunk().zip(bytes.last_chunk()) {
        let [low, high] = [low, high].map(|half| u64::from(u32::from_le_bytes(*half)));
        low | high << (8 * (bytes.len() - 4))
    } else {
        bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte))
    }
}

/// A slab whose keys take four bytes, even in an `Option`.
struct Arena<T>(Slab<T>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Id(NonZeroU32);

impl Id {
    #[inline]
    fn key(self) -> usize {
        self.0.get() as usize - 1
    }
}

impl<T> Arena<T> {
    fn insert(&mut self, item: T) -> Id {
        let id = u32::try_from(self.0.insert(item) + 1).ok().and_then(NonZeroU32::new);
        Id(id.expect("a tree has fewer than 2^32 nodes"))
    }

    fn remove(&mut self, id: Id) -> T {
        self.0.remove(id.key())
    }
}

impl<T> Index<Id> for Arena<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: Id) -> &T {
        &self.0[id.key()]
    }
}

impl<T> IndexMut<Id> for Arena<T> {
    #[inline]
    fn index_mut(&mut self, id: Id) -> &mut T {
        &mut self.0[id.key()]
    }
}

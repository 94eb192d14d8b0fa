//! A trie of patterns, kept in flat arrays so that nothing recurses and a node owns no map.

use std::fmt;
use std::hash::{BuildHasher, Hasher};
use std::num::NonZeroU32;
use std::ops::{Index, IndexMut};

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use slab::Slab;
use smallvec::SmallVec;

use super::levels;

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
    /// Every node that is not a wildcard, by its parent and name.
    literals: HashTable<Id>,
    hasher: RandomState,
}

/// One level of one or more patterns.
struct Node {
    /// Its name, as in a [`Name`].
    head: Box<[u8]>,
    tail: u64,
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
    /// All but the last eight bytes.
    head: &'a [u8],
    /// Those, as a big-endian number. No name has a NUL, so the number also tells how many.
    tail: u64,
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
        let mut visit = |value: Option<Id>| {
            if let Some(value) = value {
                visit(&self.values[value]);
            }
        };
        // A place in the walk is a node and the levels left to match below it.
        let mut place = (ROOT, Some(topic));
        let mut untried = SmallVec::<[_; 16]>::new();
        let mut wildcards = !topic.starts_with(b"$"); // [MQTT-4.7.2-1]
        loop {
            let (id, rest) = place;
            let node = &self.nodes[id];
            let [exact, any_suffix] = node.values;
            if wildcards {
                visit(any_suffix);
            }
            let next = if let Some(rest) = rest {
                let (name, rest) = split_level(rest);
                let (literal, any) =
                    (self.literal(id, node, name), node.any_level.filter(|_| wildcards));
                if let (Some(_), Some(any)) = (literal, any) {
                    untried.push((any, rest));
                }
                literal.or(any).map(|child| (child, rest))
            } else {
                visit(exact);
                None
            };
            let Some(next) = next.or_else(|| untried.pop()) else { return };
            (place, wildcards) = (next, true);
        }
    }

    fn find(&self, pattern: &str) -> Option<Id> {
        names(pattern).try_fold(ROOT, |id, name| self.child(id, name))
    }

    fn child(&self, parent: Id, name: Name<'_>) -> Option<Id> {
        let node = &self.nodes[parent];
        match name.tail {
            ANY_LEVEL => node.any_level,
            _ => self.literal(parent, node, name),
        }
    }

    #[inline(always)]
    fn literal(&self, parent: Id, node: &Node, name: Name<'_>) -> Option<Id> {
        let is_it = |&id: &Id| {
            let child = &self.nodes[id];
            child.parent == parent && child.name() == name
        };
        match node.literal_count {
            0 => None,
            1 => NonZeroU32::new(node.literal_xor).map(Id).filter(is_it),
            _ => self.literals.find(hash(&self.hasher, parent, name), is_it).copied(),
        }
    }

    fn attach(&mut self, parent: Id, name: Name<'_>) -> Id {
        let Self { nodes, literals, hasher, .. } = self;
        let id = nodes.insert(Node::new(parent, name));
        let above = &mut nodes[parent];
        match name.tail {
            ANY_LEVEL => above.any_level = Some(id),
            _ => {
                above.literal_count += 1;
                above.literal_xor ^= id.0.get();
                let rehash = |&id: &Id| hash(hasher, nodes[id].parent, nodes[id].name());
                literals.insert_unique(rehash(&id), id, rehash);
            }
        }
        id
    }

    /// Removes a leaf and returns its parent.
    fn detach(&mut self, id: Id) -> Id {
        let leaf = self.nodes.remove(id);
        let (parent, name) = (leaf.parent, leaf.name());
        let above = &mut self.nodes[parent];
        match name.tail {
            ANY_LEVEL => above.any_level = None,
            _ => {
                above.literal_count -= 1;
                above.literal_xor ^= id.0.get();
                let entry = self
                    .literals
                    .find_entry(hash(&self.hasher, parent, name), |&other| other == id);
                entry.expect("every literal is in the table").remove();
            }
        }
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
    fn new(parent: Id, Name { head, tail }: Name<'_>) -> Self {
        Self {
            head: head.into(),
            tail,
            parent,
            values: [None; 2],
            any_level: None,
            literal_count: 0,
            literal_xor: 0,
        }
    }

    #[inline]
    fn name(&self) -> Name<'_> {
        Name { head: &self.head, tail: self.tail }
    }

    fn is_unused(&self) -> bool {
        self.values == [None; 2] && self.any_level.is_none() && self.literal_count == 0
    }
}

impl PartialEq for Name<'_> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        (self.tail, self.head.len()) == (other.tail, other.head.len())
            && (self.head.is_empty() || self.head == other.head)
    }
}

#[inline]
fn hash(state: &RandomState, parent: Id, name: Name<'_>) -> u64 {
    let mut hasher = state.build_hasher();
    if !name.head.is_empty() {
        hasher.write(name.head);
    }
    hasher.write_u64(name.tail);
    hasher.write_u32(parent.0.get());
    hasher.finish()
}

/// The levels that lead to a pattern's node.
fn names(pattern: &str) -> impl Iterator<Item = Name<'_>> {
    levels(pattern).map(|level| split_level(level).0).filter(|name| name.tail != ANY_SUFFIX)
}

/// Which of its node's [`Node::values`] is the pattern's.
fn ending(pattern: &str) -> usize {
    usize::from(pattern.ends_with('#'))
}

/// The first level, and the others if there are any.
#[inline]
fn split_level(levels: &[u8]) -> (Name<'_>, Option<&[u8]>) {
    let (mut len, mut tail) = (0_usize, 0);
    for &byte in levels.iter().take_while(|&&byte| byte != b'/') {
        (len, tail) = (len + 1, tail << 8 | u64::from(byte));
    }
    (Name { head: &levels[..len.saturating_sub(8)], tail }, levels.get(len + 1..))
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

package pubsub

import (
	"encoding/binary"
	"math/bits"
	"slices"
	"sort"
	"sync"

	"github.com/ringlane/ringlane/pubsub/internal/topics"
	"github.com/ringlane/ringlane/pubsub/internal/wire"
)

// item is something that a subscriber keeps. Its Body is its own, and is one of these:
//
//   - for Messages, the wanted records, as spans;
//   - for a Fragment that came early, the datagram's body;
//   - for a Fragment in the ready queue or being put together, the whole message's data;
//   - empty, if nothing in the datagram is wanted or the item is a loss.
type item struct {
	wire.Datagram
	wanted int    // records in the spans
	topic  []byte // of a whole message
	total  int    // its length when complete
	loss   *LossError
	stream *stream
	next   *item
}

// A span is consecutive wanted records of a datagram. It starts with the number of
// unwanted records before it and its own length, in 2 bytes each.
const spanHeader = 4

// keepWanted sets the item to what a subscriber wants of a Messages datagram.
func (it *item) keepWanted(d *wire.Datagram, set *topics.Set) {
	it.Header, it.Body, it.wanted = d.Header, it.Body[:0], 0
	var span []byte // from the start of the open span to the end of the datagram
	skipped := 0
	closeSpan := func(rest []byte) {
		span = span[:len(span)-len(rest)]
		it.Body = binary.LittleEndian.AppendUint16(it.Body, uint16(skipped))
		it.Body = binary.LittleEndian.AppendUint16(it.Body, uint16(len(span)))
		it.Body, span, skipped = append(it.Body, span...), nil, 0
	}
	r := wire.Records{Rest: d.Body}
	for rest := r.Rest; r.Next(); rest = r.Rest {
		if r.NewTopic {
			if want := wants(set, r.Topic.Name); want && span == nil {
				span = rest
			} else if !want && span != nil {
				closeSpan(rest)
			}
		}
		if span == nil {
			skipped++
		} else {
			it.wanted++
		}
	}
	if span != nil {
		closeSpan(nil)
	}
}

// wants reports whether to keep a message for Receive. Until the first subscription
// everything is kept, so that nothing is missed between Listen and SubscribePattern.
func wants(set *topics.Set, topic []byte) bool { return set.Untouched() || set.Match(topic) }

// nextSpan splits the first span off spans.
func nextSpan(spans []byte) (skipped uint64, records, rest []byte) {
	end := spanHeader + int(binary.LittleEndian.Uint16(spans[2:]))
	return uint64(binary.LittleEndian.Uint16(spans)), spans[spanHeader:end], spans[end:]
}

// itemOverhead is charged to the Buffer for each item, besides its body. It covers
// the item and its share of what points to it.
const itemOverhead = 256

// pools holds free items by the capacity of their bodies, up to MaxMessageSize.
var pools [77]sync.Pool

// sizeClass rounds a body's size up, by a quarter at most.
func sizeClass(size int) (class, capacity int) {
	if size <= 64 {
		return 0, 64
	}
	shift := bits.Len(uint(size-1)) - 3
	quarters := (size-1)>>shift + 1 // 5 to 8
	return (shift-4)*4 + quarters - 4, quarters << shift
}

// itemCost returns what an item with a body of that size is charged.
func itemCost(size int) int {
	_, capacity := sizeClass(size)
	return itemOverhead + capacity
}

// newItem returns an item whose empty Body has room for size bytes.
func newItem(size int) *item {
	class, capacity := sizeClass(size)
	it, _ := pools[class].Get().(*item)
	if it == nil {
		it = &item{Datagram: wire.Datagram{Body: make([]byte, 0, capacity)}}
	}
	return it
}

// clone returns a copy of a datagram's item that has memory of its own.
func (it *item) clone() *item {
	c := newItem(len(it.Body))
	c.Header, c.Body, c.wanted = it.Header, append(c.Body, it.Body...), it.wanted
	return c
}

func (it *item) cost() int { return itemOverhead + cap(it.Body) }

func (it *item) free() {
	class, _ := sizeClass(cap(it.Body))
	*it = item{Datagram: wire.Datagram{Body: it.Body[:0]}, topic: it.topic[:0]}
	pools[class].Put(it)
}

// list is a queue of items.
type list struct{ head, tail *item }

func (l *list) push(it *item) { l.join(list{it, it}) }

// join appends m, which must not be empty.
func (l *list) join(m list) {
	if l.head == nil {
		l.head = m.head
	} else {
		l.tail.next = m.head
	}
	l.tail = m.tail
}

// pop returns the first item, or nil.
func (l *list) pop() *item {
	it := l.head
	if it != nil {
		if l.head, it.next = it.next, nil; l.head == nil {
			l.tail = nil
		}
	}
	return it
}

// run is datagrams with consecutive numbers, first to end-1.
type run struct {
	first, end uint64
	list
}

// runs holds the datagrams that came early, in order, with a gap between each run
// and the next. It takes memory for what has arrived, however wide the gaps.
type runs []run

// maxRuns bounds the time that an insertion takes.
const maxRuns = 4096

// find returns the index of the first run that ends after sequence, and whether
// that run holds it.
func (rs runs) find(sequence uint64) (int, bool) {
	i := sort.Search(len(rs), func(i int) bool { return rs[i].end > sequence })
	return i, i < len(rs) && rs[i].first <= sequence
}

// insert adds a datagram that is not held yet.
func (rs *runs) insert(it *item) {
	i, _ := rs.find(it.Sequence)
	if i > 0 && (*rs)[i-1].end == it.Sequence {
		i--
		(*rs)[i].push(it)
		(*rs)[i].end++
	} else {
		*rs = slices.Insert(*rs, i, run{it.Sequence, it.Sequence + 1, list{it, it}})
	}
	if i+1 < len(*rs) && (*rs)[i].end == (*rs)[i+1].first {
		after := rs.remove(i + 1)
		(*rs)[i].join(after.list)
		(*rs)[i].end = after.end
	}
}

// pop removes the first datagram.
func (rs *runs) pop() *item {
	r := &(*rs)[0]
	it := r.pop()
	if r.first++; r.first == r.end {
		rs.remove(0)
	}
	return it
}

func (rs *runs) remove(i int) run {
	r := (*rs)[i]
	*rs = slices.Delete(*rs, i, i+1)
	if cap(*rs) > 64 && len(*rs) < cap(*rs)/4 {
		*rs = append(make(runs, 0, cap(*rs)/2), *rs...)
	}
	return r
}

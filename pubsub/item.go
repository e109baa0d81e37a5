package pubsub

import (
	"math/bits"
	"slices"
	"sort"
	"sync"

	"github.com/ringlane/ringlane/pubsub/internal/wire"
)

// item is a datagram that a subscriber has kept, or a loss to report.
type item struct {
	wire.Datagram // Body is the item's own; it is empty if no message in it is wanted
	loss          *LossError
	stream        *stream
	next          *item
}

// itemOverhead is charged to the Buffer for each item, besides its body. It covers
// the item and its share of what points to it.
const itemOverhead = 256

// pools holds free items by the capacity of their bodies.
var pools [41]sync.Pool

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

func newItem(st *stream, h *wire.Header, body []byte) *item {
	class, capacity := sizeClass(len(body))
	it, _ := pools[class].Get().(*item)
	if it == nil {
		it = &item{Datagram: wire.Datagram{Body: make([]byte, 0, capacity)}}
	}
	it.Header, it.Body, it.stream = *h, append(it.Body, body...), st
	return it
}

func (it *item) cost() int { return itemOverhead + cap(it.Body) }

func (it *item) free() {
	class, _ := sizeClass(cap(it.Body))
	*it = item{Datagram: wire.Datagram{Body: it.Body[:0]}}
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

func (rs *runs) remove(i int) run {
	r := (*rs)[i]
	*rs = slices.Delete(*rs, i, i+1)
	if cap(*rs) > 64 && len(*rs) < cap(*rs)/4 {
		*rs = append(make(runs, 0, cap(*rs)/2), *rs...)
	}
	return r
}

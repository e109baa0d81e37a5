package transfer

import "slices"

// A fifo is a queue that stops allocating once it has reached its greatest length.
type fifo[T any] struct {
	items []T
	head  int
}

func (q *fifo[T]) len() int  { return len(q.items) - q.head }
func (q *fifo[T]) all() []T  { return q.items[q.head:] }
func (q *fifo[T]) front() *T { return &q.items[q.head] }

func (q *fifo[T]) push(item T) {
	if len(q.items) == cap(q.items) && q.head > len(q.items)/2 {
		q.items, q.head = slices.Delete(q.items, 0, q.head), 0
	}
	q.items = append(q.items, item)
}

func (q *fifo[T]) pop() T {
	var zero T
	item := q.items[q.head]
	q.items[q.head] = zero
	if q.head++; q.head == len(q.items) {
		q.items, q.head = q.items[:0], 0
	}
	return item
}

func (q *fifo[T]) removeFunc(match func(T) bool) {
	q.items = q.items[:q.head+len(slices.DeleteFunc(q.all(), match))]
}

//go:build linux

package stream

import (
	"time"

	"github.com/ringlane/ringlane/internal/wait"
)

// Direction is one half of a stream.
type Direction int

// The directions.
const (
	In Direction = iota
	Out
)

// End is the set of ways in which one side has finished. The first three
// values cross between peers, and are fixed.
type End uint32

// The ends.
const (
	// Finished means that the side has written its last byte.
	Finished End = 1 << iota
	// Closed means that it will read no more.
	Closed
	// Reset means that it gave up, or closed with bytes unread.
	Reset
	// Broken means that the link failed; [Link.Err] says how.
	Broken
)

// A Link makes the bytes of one stream's send ring appear in another's receive
// ring. Its methods may be called concurrently, also after Close; all but
// Interrupt are called only before Free.
type Link interface {
	// Poll updates the rings and Peer with whatever has arrived.
	Poll()
	// Sent follows each publication in the send ring.
	Sent()
	// Consumed follows each release in the receive ring. A writer that waits
	// for at most MaxLoan bytes must get them once the reader lacks as many.
	Consumed()
	// Peer returns how the peer has ended. By then all the bytes that it wrote
	// before are in the receive ring.
	Peer() End
	// Err returns why the link is Broken.
	Err() error
	// Sleep asks to be woken, looks at c again, and parks unless it is ready.
	// It may return early. One goroutine per direction calls it.
	Sleep(d Direction, c wait.Condition)
	// Interrupt makes Sleep look at its condition again.
	Interrupt(d Direction)
	// Shut tells the peer of an end. Nothing is sent after it.
	Shut(End)
	// Close waits up to linger for what was sent to be safe from this
	// process's exit, and releases everything but the rings' memory.
	Close(linger time.Duration) error
	// Free releases the rings' memory.
	Free()
}

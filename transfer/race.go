//go:build race

package transfer

import "sync/atomic"

var streams atomic.Uint64

// crossStream shows the race detector that a frame is written before it is read,
// which it cannot see in a ring. A test with both ends in one process would
// otherwise get reports on its regions. Package syscall does the same for sockets.
func crossStream() { streams.Add(1) }

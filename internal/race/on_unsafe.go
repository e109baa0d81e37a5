//go:build race

package race

import (
	"runtime"
	"unsafe"
)

// wire stands for every link, since a reply may come back on another.
var wire int64

// Sending comes before bytes are handed to a link.
func Sending() { runtime.RaceReleaseMerge(unsafe.Pointer(&wire)) }

// Received comes after bytes are taken from a link.
func Received() { runtime.RaceAcquire(unsafe.Pointer(&wire)) }

//go:build linux && (amd64 || arm64)

package mlx5

import (
	"io"
	"reflect"
)

// Bytes of the encoders' and the decoder's tables, for a test to break.
var (
	ReadOpcode    = &opcodes[4]
	Rate40        = &rates[7]
	FlushedStatus = (*uint8)(&statuses[0x05])
)

// SkipCompletions advances a *verbs.CQ as if it had polled n completions.
func SkipCompletions(verbsCQ io.Closer, n int) {
	p := reflect.ValueOf(verbsCQ).Elem().FieldByName("p").Elem()
	(*cq)(p.UnsafePointer()).consume(n)
}

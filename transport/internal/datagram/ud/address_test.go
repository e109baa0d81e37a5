//go:build linux

package ud

import (
	"strings"
	"testing"
)

func FuzzReplyMTU(f *testing.F) {
	f.Add(replyMagic + "\x04\x00")
	f.Add(replyMagic + "\x00\x00more")
	f.Add(replyMagic)
	f.Add(strings.Repeat("\x00", 136))
	f.Fuzz(func(t *testing.T, private string) {
		mtu := replyMTU([]byte(private))
		if mtu < 256 || !strings.HasPrefix(private, replyMagic) && mtu != largestMTU {
			t.Fatalf("%q gives an MTU of %d", private, mtu)
		}
	})
}

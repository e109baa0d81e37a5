//go:build linux

package transport_test

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"testing"

	st "github.com/ringlane/ringlane/internal/testing/streamtest"
	"github.com/ringlane/ringlane/transport"
)

// A copy whose last byte has gone has succeeded, whatever becomes of the
// connection before the source reports its end.
func TestStreamReadFromEndsWithItsSource(t *testing.T) {
	onRingLinks(t, func(t *testing.T, l st.Link) {
		l.Options.RingSize = transport.MinRingSize
		data, path := st.Bytes(1, transport.MinRingSize+1), filepath.Join(t.TempDir(), "source")
		ringful := data[:transport.MinRingSize]
		st.Must(t, os.WriteFile(path, ringful, 0o600))
		file, err := os.Open(path)
		st.Must(t, err)
		for source, whole := range map[io.Reader]bool{
			st.Keep(t, file):         true,
			bytes.NewReader(ringful): true,
			io.LimitReader(bytes.NewReader(data), transport.MinRingSize): true,
			bytes.NewReader(data): false,
		} {
			b, a := l.Pair(t) // on rdma the handshake has taken some of the dialer's ring
			copying := st.Go(func() error { _, err := a.ReadFrom(source); return err })
			st.Eventually(t, "a full ring", func() bool { return st.Ours(b).Buffered() == len(ringful) })
			st.Must(t, b.Close())
			if err := copying.Wait(t); (err == nil) != whole {
				t.Errorf("%T, wholly sent %v: %v", source, whole, err)
			}
		}
	})
}

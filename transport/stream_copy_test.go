//go:build linux

package transport_test

import (
	"bytes"
	"errors"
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
		l.Options.RingSize, l.Options.FixedLink = transport.MinRingSize, true
		const room = transport.MinRingSize - 64 // the first bytes of a lane are Ringlane's own
		data, path := st.Bytes(1, transport.MinRingSize+1), filepath.Join(t.TempDir(), "source")
		ringful := data[:room]
		st.Must(t, os.WriteFile(path, ringful, 0o600))
		file, err := os.Open(path)
		st.Must(t, err)
		for source, whole := range map[io.Reader]bool{
			st.Keep(t, file):                            true,
			bytes.NewReader(ringful):                    true,
			io.LimitReader(bytes.NewReader(data), room): true,
			bytes.NewReader(data):                       false,
		} {
			a, b := l.Pair(t)
			copying := st.Go(func() error { _, err := a.ReadFrom(source); return err })
			st.Eventually(t, "a full ring", func() bool { return st.Ours(b).Buffered() >= room })
			st.Must(t, b.Close())
			if err := copying.Wait(t); (err == nil) != whole {
				t.Errorf("%T, wholly sent %v: %v", source, whole, err)
			}
		}
	})
}

// The counters of a relay keep up with it, also where the kernel moves the bytes.
func TestStreamRelayIsCountedAsItGoes(t *testing.T) {
	onEveryLink(t, func(t *testing.T, l st.Link) {
		if l.Name == st.Net {
			return
		}
		const size = 1<<20 + 17
		source, in := l.Pair(t)
		out, sink := l.Pair(t)
		plainSource, plainIn := plainLink.Pair(t)
		for _, relay := range []struct{ feed, from st.Conn }{{source, in}, {plainSource, plainIn}} {
			before := st.Ours(out).Stats().BytesWritten
			copying := st.Go(func() error { _, err := io.Copy(out, relay.from); return err })
			st.Pass(t, relay.feed, sink, size)
			st.Eventually(t, "the bytes to be counted", func() bool { return st.Ours(out).Stats().BytesWritten == before+size })
			st.Must(t, relay.feed.Close())
			st.Must(t, copying.Wait(t))
		}
		st.Equal(t, "the bytes read", st.Ours(in).Stats().BytesRead, size)
	})
}

// Package net and package os look for a descriptor behind a reader or a writer, to copy inside the kernel.
func TestStreamCopiesByOthers(t *testing.T) {
	onEveryLink(t, func(t *testing.T, l st.Link) {
		const size = 300_000
		file, err := os.Create(filepath.Join(t.TempDir(), "copy"))
		st.Must(t, err)
		st.Keep(t, file)
		near, far := plainLink.Pair(t)
		for _, target := range []io.ReaderFrom{file, near} {
			a, b := l.Pair(t)
			writing := st.Go(func() error { _, err := st.CopyPattern(a, 1, size, 50_000); return errors.Join(err, a.Close()) })
			copying := st.Go(func() error {
				n, err := target.ReadFrom(b)
				if err == nil && n != size {
					err = io.ErrUnexpectedEOF
				}
				return err
			})
			if target == near {
				_, err = st.ReadPattern(far, 1, size)
			}
			st.Must(t, errors.Join(err, copying.Wait(t), writing.Wait(t)))
		}
		_, err = file.Seek(0, io.SeekStart)
		st.Must(t, err)
		a, b := l.Pair(t)
		sending := st.Go(func() error { _, err := io.Copy(a, file); return err })
		_, err = st.ReadPattern(b, 1, size)
		st.Must(t, errors.Join(err, sending.Wait(t)))
	})
}

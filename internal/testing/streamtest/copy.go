//go:build linux

package streamtest

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/ringlane/ringlane/transport"
)

var errBroken = errors.New("broken on purpose")

func testReadFrom(t *testing.T, l Link) {
	l.Options.RingSize = transport.MinRingSize
	a, b := l.Pair(t)
	data := Bytes(7, 100_003)
	path := filepath.Join(t.TempDir(), "source")
	Must(t, os.WriteFile(path, data, 0o600))
	file, err := os.Open(path)
	Must(t, err)
	Keep(t, file)
	for _, source := range []struct {
		io.Reader
		want []byte
		err  error
	}{
		{Reader: bytes.NewReader(data), want: data},
		{Reader: bytes.NewBuffer(data), want: data},
		{Reader: strings.NewReader("")},
		{Reader: limited(file, 40_000), want: data[:40_000]},
		{Reader: file, want: data[40_000:]},
		{Reader: iotest.DataErrReader(bytes.NewReader(data[:3000])), want: data[:3000]},
		{Reader: io.MultiReader(bytes.NewReader(data[:9]), iotest.ErrReader(errBroken)), want: data[:9], err: errBroken},
	} {
		var n int64
		copying := Go(func() (err error) { n, err = a.ReadFrom(source.Reader); return err })
		expect(t, b, source.want)
		WantAny(t, copying.Wait(t), source.err)
		Equal(t, "the count copied", int(n), len(source.want))
	}

	// A source that waits holds up neither other writes nor Close.
	r, w, err := os.Pipe()
	Must(t, err)
	Keep(t, r)
	Keep(t, w)
	copying := Go(func() error { _, err := a.ReadFrom(struct{ io.Reader }{r}); return err })
	Pass(t, w, b, 100)
	Works(t, a, b)
	Must(t, Go(a.Close).Wait(t))
	send(t, w, []byte{1})
	WantAny(t, copying.Wait(t), net.ErrClosed)
}

func testWriteTo(t *testing.T, l Link) {
	l.Options.RingSize = transport.MinRingSize
	ln, data := l.Listen(t), Bytes(8, 100_003)
	copyTo := func(w io.Writer) (int64, error) {
		a, b := l.pairOn(t, ln)
		go func() {
			_, _ = a.Write(data)
			_ = a.Close()
		}()
		if ours, ok := b.(*transport.Conn); ok { // peeked bytes come first
			_, err := ours.Peek(10)
			Must(t, err)
		}
		return b.WriteTo(w)
	}
	file, err := os.Create(filepath.Join(t.TempDir(), "target"))
	Must(t, err)
	Keep(t, file)
	var direct, wrapped bytes.Buffer
	for _, w := range []io.Writer{file, &direct, struct{ io.Writer }{&wrapped}, io.Discard} {
		n, err := copyTo(w)
		Must(t, err)
		Equal(t, "the count copied", int(n), len(data))
	}
	stored, err := os.ReadFile(file.Name())
	Must(t, err)
	for _, got := range [][]byte{stored, direct.Bytes(), wrapped.Bytes()} {
		wantBytes(t, got, data)
	}

	Must(t, file.Close())
	_, err = copyTo(file)
	WantAny(t, err, os.ErrClosed)

	a, _ := l.pairOn(t, ln)
	Must(t, a.SetReadDeadline(longAgo))
	_, err = a.WriteTo(io.Discard)
	WantAny(t, err, os.ErrDeadlineExceeded)
}

// io.Copy joins the link to itself, to the tcp link and to package net, in both directions.
func testRelay(t *testing.T, l Link) {
	for _, other := range []Link{l, Loopback(TCP), Loopback(Net)} {
		client, front := l.Pair(t)
		back, server := other.Pair(t)
		relay := func(to, from Conn, count *int64) Call {
			return Go(func() (err error) {
				*count, err = io.Copy(to, from)
				return errors.Join(err, to.CloseWrite())
			})
		}
		var up, down int64
		forth, backward := relay(back, front, &up), relay(front, back, &down)
		size := Scale(700_000, 100_000, 16<<20)
		Pass(t, client, server, size)
		Must(t, client.CloseWrite())
		WantEOF(t, ReadError(server))
		Pass(t, server, client, size+1)
		Must(t, server.Close())
		WantEOF(t, ReadError(client))
		Must(t, errors.Join(forth.Wait(t), backward.Wait(t)))
		Equal(t, "the counts copied", [2]int{int(up), int(down)}, [2]int{size, size + 1})
	}
}

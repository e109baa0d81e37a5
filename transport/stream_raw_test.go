//go:build linux

package transport_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/inspect"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	st "github.com/ringlane/ringlane/internal/testing/streamtest"
	"github.com/ringlane/ringlane/transport"
	"github.com/ringlane/ringlane/transport/connlist"
)

// verdict makes the check that a connection pool makes of an idle connection.
func verdict(t *testing.T, c net.Conn, flags int) (v string) {
	t.Helper()
	raw, err := c.(syscall.Conn).SyscallConn()
	st.Must(t, err)
	st.Must(t, raw.Read(func(fd uintptr) bool {
		b := make([]byte, 1)
		switch n, _, err := unix.Recvfrom(int(fd), b, flags); {
		case err == unix.EAGAIN:
			v = "healthy"
		case err != nil:
			v = err.Error()
		case n == 0:
			v = "closed"
		default:
			v = "data " + string(b)
		}
		return true
	}))
	return v
}

func TestStreamPoolChecks(t *testing.T) {
	onEveryLink(t, func(t *testing.T, l st.Link) {
		becomes := func(c net.Conn, want string) {
			t.Helper()
			got := "healthy"
			st.Eventually(t, "a verdict", func() bool { got = verdict(t, c, unix.MSG_PEEK); return got != "healthy" })
			st.Equal(t, "the verdict", got, want)
		}
		a, b := l.Pair(t)
		st.Equal(t, "the verdict on a new connection", verdict(t, a, 0), "healthy")
		st.Works(t, a, b)
		st.Equal(t, "the verdict on a used connection", verdict(t, a, 0), "healthy")

		_, err := b.Write([]byte("xyz"))
		st.Must(t, err)
		becomes(a, "data x")
		st.Equal(t, "what a read takes", verdict(t, a, 0), "data x")
		rest := make([]byte, 2)
		_, err = io.ReadFull(a, rest)
		st.Must(t, errors.Join(err, b.Close()))
		st.Equal(t, "what is left", string(rest), "yz")
		becomes(a, "closed")

		a, b = l.Pair(t)
		st.Must(t, errors.Join(b.SetLinger(0), b.Close()))
		becomes(a, syscall.ECONNRESET.Error())

		// A callback that finds nothing is called again when there is something.
		a, b = l.Pair(t)
		raw, err := a.(syscall.Conn).SyscallConn()
		st.Must(t, err)
		waiting := st.Go(func() error {
			return raw.Read(func(fd uintptr) bool { _, err := unix.Read(int(fd), make([]byte, 1)); return err != unix.EAGAIN })
		})
		waiting.Blocks(t)
		_, err = b.Write([]byte{1})
		st.Must(t, errors.Join(err, waiting.Wait(t), a.Close()))
		st.WantOpError(t, raw.Read(func(uintptr) bool { return true }), "raw-read", net.ErrClosed)
	})
}

// Nothing may write to the socket, or copy it, while bytes can bypass it.
func TestStreamRawWrites(t *testing.T) {
	st.CheckLeaks(t)
	write := func(c net.Conn) error {
		raw, err := st.Ours(c).SyscallConn()
		st.Must(t, err)
		return raw.Write(func(fd uintptr) bool { _, _ = unix.Write(int(fd), []byte{1}); return true })
	}
	a, b := shmLink.Pair(t)
	for _, c := range []st.Conn{a, b} {
		_, err := st.Ours(c).File()
		st.WantOpError(t, err, "file", errors.ErrUnsupported)
		st.WantOpError(t, write(c), "raw-write", errors.ErrUnsupported)
	}
	a, b = tcpLink.Pair(t)
	st.Must(t, errors.Join(write(a), st.ReadError(b)))
	f, err := st.Ours(a).File()
	st.Must(t, err)
	st.Must(t, f.Close())
}

func TestStreamWriteBuffers(t *testing.T) {
	onEveryLink(t, func(t *testing.T, l st.Link) {
		if l.Name == st.Net {
			return
		}
		a, b := l.Pair(t)
		const writers, records, parts = 8, 30, 16
		size := func(record int) int { return 1 + record*record*7 }
		var calls []st.Call
		for w := range byte(writers) {
			calls = append(calls, st.Go(func() error {
				for r := range records {
					v := net.Buffers{{w, byte(r)}, nil}
					for range parts {
						v = append(v, bytes.Repeat([]byte{w}, size(r)))
					}
					if n, err := st.Ours(a).WriteBuffers(&v); err != nil || len(v) != 0 || int(n) != 2+parts*size(r) {
						return errors.Join(err, io.ErrShortWrite)
					}
				}
				return nil
			}))
		}
		for range writers * records {
			header := make([]byte, 2)
			_, err := io.ReadFull(b, header)
			st.Must(t, err)
			body := make([]byte, parts*size(int(header[1])))
			_, err = io.ReadFull(b, body)
			st.Must(t, err)
			if bytes.Count(body, header[:1]) != len(body) {
				t.Fatalf("record %d of writer %d is torn", header[1], header[0])
			}
		}
		for _, call := range calls {
			st.Must(t, call.Wait(t))
		}
	})
}

func TestStreamWriteBuffersIsOneSystemCall(t *testing.T) {
	st.CheckLeaks(t)
	a, _ := tcpLink.Pair(t)
	segments := func() (n uint32) {
		raw, err := st.Ours(a).SyscallConn()
		st.Must(t, err)
		st.Must(t, raw.Control(func(fd uintptr) {
			info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
			st.Must(t, err)
			n = info.Data_segs_out - info.Total_retrans
		}))
		return n
	}
	v := net.Buffers(slices.Repeat([][]byte{[]byte("part")}, 16))
	_, err := st.Ours(a).WriteBuffers(&v)
	st.Must(t, err)
	st.Equal(t, "the segments sent, with no delay", segments(), 1)
}

var inspectorRole = proctest.Register("stream-inspector", func(args []string) error {
	_, err := inspect.Fetch(context.Background(), os.Getppid())
	fmt.Println(errors.Is(err, os.ErrPermission))
	// The name is no secret, so the process must check for itself.
	c, err := net.Dial("unix", args[0])
	if err != nil {
		return err
	}
	b, _ := io.ReadAll(c)
	fmt.Println(len(b))
	return nil
})

// The API, the handler and another process all get the same list.
func TestStreamConnections(t *testing.T) {
	st.CheckLeaks(t)
	ln := shmLink.Listen(t)
	fast, _ := shmLink.Dial(t, ln.Addr().String()), shmLink.Accept(t, ln)
	plainLink.Dial(t, ln.Addr().String())
	slow := tcpLink.Accept(t, ln)
	_, err := fast.Write([]byte("12345"))
	st.Must(t, err)

	response := httptest.NewRecorder()
	connlist.Handler().ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/", nil))
	fetched, err := inspect.Fetch(t.Context(), os.Getpid())
	st.Must(t, err)
	lists := [3][]transport.ConnInfo{transport.Connections()}
	st.Must(t, errors.Join(json.Unmarshal(response.Body.Bytes(), &lists[1]), json.Unmarshal(fetched, &lists[2])))
	for _, list := range lists {
		st.Equal(t, "the connections", len(list), 3)
		first, last := list[0], list[2]
		if first.Local != fast.LocalAddr().String() || !first.Dialed || first.Route.Link != transport.LinkSHM || first.Stats.BytesWritten != 5 || first.Fallbacks != nil {
			t.Errorf("the first is %+v", first)
		}
		if last.Remote != slow.RemoteAddr().String() || last.Dialed || last.Route.Link != transport.LinkTCP || len(last.Fallbacks) != 2 || last.Fallbacks[0].Reason != transport.ReasonPeer {
			t.Errorf("the last is %+v", last)
		}
	}

	if os.Geteuid() == 0 {
		name := proctest.Run(t, proctest.Shell(`for inode in $(readlink /proc/`+strconv.Itoa(os.Getpid())+`/fd/* | tr -dc '0-9\n'); do
			grep -o " $inode @ringlane/inspect/.*" /proc/net/unix | cut -d' ' -f3; done`))
		stranger := proctest.Start(t, inspectorRole.Cmd(strings.TrimSpace(name)).AsNobody())
		st.Equal(t, "whether another user is refused", stranger.Line(), "true")
		st.Equal(t, "the bytes that it gets by itself", stranger.Line(), "0")
	}
}

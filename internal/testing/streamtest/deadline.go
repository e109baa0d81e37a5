//go:build linux

package streamtest

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"testing"
	"time"
)

// moments are delays that find a blocked call not yet started, spinning and asleep.
var moments = []time.Duration{0, 20 * time.Microsecond, 150 * time.Microsecond, 5 * time.Millisecond}

func testReadDeadline(t *testing.T, p *Peer) {
	c := p.Open(t, Echo)
	for _, moment := range moments {
		for range Scale(10, 1, 100) { // a run of quick answers makes the next wait spin
			Pass(t, c, c, 1)
		}
		reading := GoRead(c)
		time.Sleep(moment)
		Must(t, c.SetReadDeadline(longAgo))
		WantTimeout(t, reading.Wait(t), "read")

		deadline := time.Now().Add(moment)
		Must(t, c.SetReadDeadline(deadline))
		WantTimeout(t, ReadError(c), "read")
		if early := time.Until(deadline); early > 0 {
			t.Fatalf("Read timed out %v early", early)
		}

		// An expired deadline holds back even bytes that have arrived, and loses none.
		send(t, c, []byte("late"))
		time.Sleep(moment)
		WantTimeout(t, ReadError(c), "read")
		Must(t, c.SetReadDeadline(time.Time{}))
		expect(t, c, []byte("late"))
	}
}

// A write that times out has sent exactly the bytes that it counts.
func testWriteDeadline(t *testing.T, l Link) {
	a, b := l.Pair(t)
	for seed, moment := range moments {
		var written int
		writing := Go(func() (err error) {
			written, err = CopyPattern(a, seed, endless, 256<<10)
			return err
		})
		time.Sleep(4 * moment)
		Must(t, a.SetWriteDeadline(longAgo))
		WantTimeout(t, writing.Wait(t), "write")
		Must(t, a.SetWriteDeadline(time.Time{}))
		_, err := ReadPattern(b, seed, written)
		Must(t, err)
		Works(t, a, b)
	}
}

func testMovedDeadline(t *testing.T, l Link) {
	a, b := l.Pair(t)
	for _, later := range []time.Time{time.Now().Add(time.Hour), {}, time.Unix(1<<40, 0)} {
		Must(t, a.SetDeadline(time.Now().Add(2*time.Millisecond)))
		Must(t, a.SetDeadline(later))
		reading := GoRead(a)
		reading.Blocks(t)
		send(t, b, []byte{1})
		Must(t, reading.Wait(t))

		reading = GoRead(a)
		Must(t, a.SetDeadline(time.Now().Add(time.Millisecond)))
		WantTimeout(t, reading.Wait(t), "read")
	}
	Must(t, a.SetDeadline(time.Now().Add(time.Millisecond)))
	Must(t, a.SetDeadline(time.Now().Add(5*time.Millisecond)))
	WantTimeout(t, ReadError(a), "read")
}

// Hijack interrupts the server's background read with a past deadline, and waits for it.
func testHTTPUpgrade(t *testing.T, l Link) {
	ln := l.Listen(t)
	server := Keep(t, &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		moment, _ := time.ParseDuration(r.Header.Get("Moment"))
		time.Sleep(moment)
		c, _, err := http.NewResponseController(w).Hijack()
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		defer c.Close()
		fmt.Fprint(c, "HTTP/1.1 101 Switching Protocols\r\n\r\n")
		_, _ = io.Copy(c, c)
	})})
	serving := Go(func() error { return server.Serve(ln) })
	for _, moment := range moments {
		c := l.Dial(t, ln.Addr().String())
		fmt.Fprintf(c, "GET / HTTP/1.1\r\nHost: test\r\nMoment: %dns\r\n\r\n", moment)
		Equal(t, "the status", readStatus(t, c), http.StatusSwitchingProtocols)
		Pass(t, c, c, 1000)
	}
	Must(t, server.Close())
	WantAny(t, serving.Wait(t), http.ErrServerClosed)
}

func readStatus(t *testing.T, c net.Conn) int {
	t.Helper()
	response, err := http.ReadResponse(bufio.NewReader(c), nil)
	Must(t, err)
	Must(t, response.Body.Close())
	return response.StatusCode
}

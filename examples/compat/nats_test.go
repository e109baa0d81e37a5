// Compiling nats-server for the race detector would take minutes.

//go:build linux && !race

package compat

import (
	"bytes"
	"net"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
)

func startNATS(t *testing.T, port int) *server.Server {
	// No other test uses this loopback address, so the port stays free during a restart.
	s, err := server.NewServer(&server.Options{Host: "127.0.42.22", Port: port, NoSigs: true, WriteDeadline: timeout, AuthTimeout: timeout.Seconds()})
	must(t, err)
	s.Start()
	if !s.ReadyForConnections(timeout) {
		t.Fatal("nats-server did not start")
	}
	return s
}

func TestNATS(t *testing.T) {
	broker := startNATS(t, server.RANDOM_PORT)
	defer func() { broker.Shutdown() }()
	port := broker.Addr().(*net.TCPAddr).Port

	onEachRoute(t, broker.Addr().String(), func(t *testing.T, s stack, address string) {
		connect := func() *nats.Conn {
			c, err := nats.Connect("nats://"+address, nats.SetCustomDialer(s), nats.Timeout(timeout),
				nats.MaxReconnects(-1), nats.ReconnectWait(10*time.Millisecond), nats.ReconnectJitter(0, 0))
			must(t, err)
			t.Cleanup(c.Close)
			return c
		}
		publisher, subscriber := connect(), connect()
		feed, err := subscriber.SubscribeSync("feed")
		must(t, err)
		_, err = subscriber.Subscribe("echo", func(m *nats.Msg) { _ = m.Respond(m.Data) }) // the requester notices a failure
		must(t, err)

		exchange := func() {
			must(t, subscriber.FlushTimeout(timeout))
			const count, size = 5000, 512
			data := randomBytes(count * size)
			for i := range count {
				must(t, publisher.Publish("feed", data[i*size:][:size]))
			}
			for i := range count {
				m, err := feed.NextMsg(timeout)
				must(t, err)
				if !bytes.Equal(m.Data, data[i*size:][:size]) {
					t.Fatalf("message %d is wrong", i)
				}
			}
			largest := data[:publisher.MaxPayload()]
			reply, err := publisher.Request("echo", largest, timeout)
			must(t, err)
			if !bytes.Equal(reply.Data, largest) {
				t.Fatal("the reply is wrong")
			}
		}
		exchange()

		broker.Shutdown()
		broker.WaitForShutdown()
		broker = startNATS(t, port)
		for _, c := range []*nats.Conn{publisher, subscriber} {
			eventually(t, "the client reconnects", func() bool { return c.IsConnected() && c.ConnectedServerId() == broker.ID() })
		}
		exchange()
	})
}

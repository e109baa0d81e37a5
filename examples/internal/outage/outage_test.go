//go:build linux

package outage

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	st "github.com/ringlane/ringlane/internal/testing/streamtest"
	"github.com/ringlane/ringlane/message"
	"github.com/ringlane/ringlane/transport"
)

func TestMain(m *testing.M) { proctest.Main(m) }

var echoStream = grpc.StreamDesc{StreamName: "Echo", ClientStreams: true, ServerStreams: true, Handler: func(_ any, s grpc.ServerStream) error {
	for {
		var m wrapperspb.BytesValue
		if err := s.RecvMsg(&m); err != nil {
			return err
		}
		if err := s.SendMsg(&m); err != nil {
			return err
		}
	}
}}

// echoRole echoes a gRPC stream on one port, and messages on another.
var echoRole = proctest.Register("outage-echo", func(args []string) error {
	forGRPC, grpcErr := transport.Listen("tcp", args[0]+":0")
	forMessages, messageErr := transport.Listen("tcp", args[0]+":0")
	if err := errors.Join(grpcErr, messageErr); err != nil {
		return err
	}
	server := grpc.NewServer()
	server.RegisterService(&grpc.ServiceDesc{ServiceName: "test.Outage", Streams: []grpc.StreamDesc{echoStream}}, nil)
	go func() { _ = server.Serve(forGRPC) }()
	fmt.Println(forGRPC.Addr())
	fmt.Println(forMessages.Addr())

	conn, err := forMessages.Accept()
	if err != nil {
		return err
	}
	c, err := message.Open(context.Background(), conn, message.Config{})
	for err == nil {
		var p []byte
		if p, err = receive(c); err == nil {
			err = c.Send(p)
		}
	}
	return errors.Join(err, conn.Close())
})

func receive(c *message.Conn) ([]byte, error) {
	m, err := c.Receive()
	if err != nil {
		return nil, err
	}
	return m.Bytes()
}

// An echoUser sends numbered payloads one after the other, and checks what comes back.
type echoUser struct {
	conn    atomic.Pointer[transport.Conn]
	echoed  atomic.Int64
	running st.Call
}

func (u *echoUser) dial(ctx context.Context, address string) (net.Conn, error) {
	c, err := transport.DialContext(ctx, "tcp", address)
	if err == nil && u.conn.Swap(c.(*transport.Conn)) != nil {
		return nil, errors.Join(errors.New("the connection was made anew"), c.Close())
	}
	return c, err
}

func (u *echoUser) run(ctx context.Context, size int, echo func([]byte) ([]byte, error)) {
	u.running = st.Go(func() error {
		// The pause leaves the emulated processors time for the scripts that cause faults.
		for payload := st.Bytes(1, size); ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
			copy(payload, fmt.Sprint(u.echoed.Load()))
			if got, err := echo(payload); err != nil || !bytes.Equal(got, payload) {
				return errors.Join(err, fmt.Errorf("payload %d did not come back", u.echoed.Load()))
			}
			u.echoed.Add(1)
		}
		return nil
	})
}

func (u *echoUser) worksOn(t *testing.T, link transport.Link) {
	t.Helper()
	await := func(what string, holds func() bool) {
		t.Helper()
		st.Eventually(t, what+link.String(), func() bool {
			if time.Sleep(10 * time.Millisecond); len(u.running) > 0 {
				t.Fatal(<-u.running)
			}
			return holds()
		})
	}
	await("a move to ", func() bool { return u.conn.Load().Link() == link })
	before := u.echoed.Load()
	await("echoes on ", func() bool { return u.echoed.Load() > before+1 })
}

// One gRPC stream, and one connection of large messages, live through the loss of RDMA and return to it.
func TestLabStreamsOutliveRDMA(t *testing.T) {
	labtest.Need(t)
	peer := labtest.Peer.Start(t, echoRole.Cmd(labtest.Peer.IPv4().String()))
	users := [2]*echoUser{{}, {}}
	ctx, stop := context.WithCancel(t.Context())
	defer stop()

	client, err := grpc.NewClient("passthrough:///"+peer.Line(), grpc.WithContextDialer(users[0].dial), grpc.WithTransportCredentials(insecure.NewCredentials()))
	st.Must(t, err)
	defer client.Close()
	stream, err := client.NewStream(t.Context(), &echoStream, "/test.Outage/Echo")
	st.Must(t, err)
	users[0].run(ctx, 20_000, func(p []byte) ([]byte, error) {
		var reply wrapperspb.BytesValue
		err := errors.Join(stream.SendMsg(wrapperspb.Bytes(p)), stream.RecvMsg(&reply))
		return reply.GetValue(), err
	})

	conn, err := users[1].dial(ctx, peer.Line())
	st.Must(t, err)
	messages, err := message.Open(ctx, conn, message.Config{})
	st.Must(t, err)
	defer messages.Close()
	users[1].run(ctx, 2<<20, func(p []byte) ([]byte, error) {
		if err := messages.Send(p); err != nil {
			return nil, err
		}
		return receive(messages)
	})

	workOn := func(link transport.Link) {
		t.Helper()
		for _, u := range users {
			u.worksOn(t, link)
		}
	}
	workOn(transport.LinkRDMA)
	unblock := labtest.BlockRDMA(t, labtest.First)
	workOn(transport.LinkTCP)
	unblock()
	workOn(transport.LinkRDMA)
	labtest.Peer.RemoveCard(t, labtest.First)
	workOn(transport.LinkTCP)
	labtest.Peer.RestoreCard(t, labtest.First)
	workOn(transport.LinkRDMA)

	stop()
	for _, u := range users {
		st.Must(t, u.running.Wait(t))
	}
	st.Must(t, messages.CloseWrite())
	if _, err := messages.Receive(); err != io.EOF {
		t.Errorf("after the last echo came %v", err)
	}
}

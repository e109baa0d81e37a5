//go:build linux

package endtoend

import (
	"bytes"
	"context"
	"slices"
	"sync"
	"testing"

	"google.golang.org/grpc"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/test/bufconn"

	"github.com/ringlane/ringlane/grpcdirect"
	"github.com/ringlane/ringlane/grpcdirect/internal/wire"
)

// TestLargeMessagesStayTheProgramsOwn has each side overwrite what it has sent
// as soon as it may, and looks at the replies only after all the calls.
func TestLargeMessagesStayTheProgramsOwn(t *testing.T) {
	noLeaks(t)
	const size = 600_000
	c, _ := rig{}.start(t, &service{unary: func(ctx context.Context, r *pb.SimpleRequest) error {
		context.AfterFunc(ctx, func() { clear(r.GetPayload().GetBody()) }) // which is also the reply's
		return nil
	}})
	ctx, replies := testContext(t), make([][4]*pb.SimpleResponse, 4)
	var running sync.WaitGroup
	for i := range replies {
		running.Go(func() {
			for j := range replies[i] {
				sent := payload(size + 4*i + j)
				var err error
				if replies[i][j], err = c.UnaryCall(ctx, &pb.SimpleRequest{Payload: sent}); err != nil {
					t.Error(err)
				}
				clear(sent.GetBody())
			}
		})
	}
	running.Wait()
	for i := range replies {
		for j, reply := range replies[i] {
			if !bytes.Equal(reply.GetPayload().GetBody(), payload(size+4*i+j).GetBody()) {
				t.Errorf("reply %d of caller %d was altered", j, i)
			}
		}
	}
}

type largeReplies struct {
	pb.UnimplementedTestServiceServer
	called chan struct{}
}

func (s largeReplies) UnaryCall(context.Context, *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	s.called <- struct{}{}
	return &pb.SimpleResponse{Payload: payload(1 << 20)}, nil
}

// TestStalledLargeReplies has a client stop reading in the middle of a reply.
// Further calls must still be read, and Stop must end the writes.
func TestStalledLargeReplies(t *testing.T) {
	noLeaks(t)
	const calls = 5
	l, service := bufconn.Listen(1<<12), largeReplies{called: make(chan struct{}, calls)}
	s := rig{server: []grpc.ServerOption{grpcdirect.WaitForHandlers(true)}}.serveOn(t, l, service)
	conn := must(l.Dial())
	r := greet(t, conn, testHello)
	for id := uint32(1); id <= calls; id++ {
		must(conn.Write(slices.Concat(open(id, "UnaryCall", nil), frame(wire.Message, wire.Last, id, nil))))
		if receive(t, service.called); id == 1 {
			must(awaitFrame(r, wire.Start))
		}
	}
	check(t, receive(t, inBackground(func() error { s.Stop(); return nil })))
}

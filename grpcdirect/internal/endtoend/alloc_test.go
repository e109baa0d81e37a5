//go:build linux && !race

package endtoend

import (
	"context"
	"testing"

	pb "google.golang.org/grpc/interop/grpc_testing"
)

// TestAllocsPerCall counts on both sides together, with the stub's, the handler's and protobuf's own.
func TestAllocsPerCall(t *testing.T) {
	count := func(r rig) float64 {
		c, _ := r.start(t, &service{})
		request := &pb.SimpleRequest{}
		return testing.AllocsPerRun(2000, func() { must(c.UnaryCall(context.Background(), request)) })
	}
	if ours, theirs := count(rig{}), count(rig{}.stock()); ours > 10 || ours > theirs/10 {
		t.Errorf("%v allocations for each call, where grpc-go makes %v", ours, theirs)
	}
}

package grpcdirect

import (
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

// detailsKey is the trailer in which gRPC carries a status with details.
const detailsKey = "grpc-status-details-bin"

// validate applies gRPC's rules for metadata, which are stricter than
// HTTP/2's. Its errors are statuses.
func validate(md metadata.MD) error {
	for key, values := range md {
		if key == "" {
			return status.Error(codes.Internal, "there is an empty key in the header")
		}
		if key[0] != ':' && strings.ContainsFunc(key, illegalInKey) {
			return status.Errorf(codes.Internal, "header key %q contains illegal characters not in [0-9a-z-_.]", key)
		}
		if strings.HasSuffix(key, "-bin") {
			continue
		}
		for _, value := range values {
			if strings.ContainsFunc(value, illegalInValue) {
				return status.Errorf(codes.Internal, "header key %q contains value with non-printable ASCII characters", key)
			}
		}
	}
	return nil
}

func illegalInKey(r rune) bool {
	return (r < 'a' || r > 'z') && (r < '0' || r > '9') && r != '-' && r != '_' && r != '.'
}

func illegalInValue(r rune) bool { return r < ' ' || r > '~' }

func headerTooLarge(limit uint32, setBy string) error {
	return status.Errorf(codes.Internal, "header list size to send violates the maximum size (%d bytes) set by %s", limit, setBy)
}

# The roles and the security group that cluster.yaml names. Create them once, in the cluster's
# region, for a bucket that exists. The second command prints the group's id.
#
#   aws cloudformation deploy --stack-name fsray --template-file clusters/aws-roles.yaml \
#       --capabilities CAPABILITY_NAMED_IAM \
#       --parameter-overrides Bucket=YOUR-BUCKET SshFrom=YOUR-ADDRESS/32
#   aws cloudformation describe-stacks --stack-name fsray --query 'Stacks[0].Outputs'
#
# Ray's own role for a head may do anything in EC2, and its own group opens ssh to every address.
AWSTemplateFormatVersion: "2010-09-09"
Description: Roles and a security group for the head and the workers of an fsray cluster

Parameters:
  Bucket:
    Type: String
    Description: The name of the bucket with the store and the data
  SshFrom:
    Type: String
    Description: The addresses that may reach the nodes by ssh, such as 203.0.113.7/32
    AllowedPattern: '(\d{1,3}\.){3}\d{1,3}/([89]|[12]\d|3[0-2])'
  ClusterName:
    Type: String
    Description: The cluster_name of cluster.yaml
    Default: fsray

Outputs:
  SecurityGroup:
    Value: {Fn::GetAtt: [Nodes, GroupId]}

Resources:
  Nodes:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: The nodes of an fsray cluster
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: {Ref: SshFrom}}

  AmongNodes:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: {Fn::GetAtt: [Nodes, GroupId]}
      SourceSecurityGroupId: {Fn::GetAtt: [Nodes, GroupId]}
      IpProtocol: "-1"

  BucketAccess:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Roles: [{Ref: HeadRole}, {Ref: WorkerRole}]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket, s3:ListBucketMultipartUploads, s3:GetBucketLocation]
            Resource: {Fn::Sub: "arn:aws:s3:::${Bucket}"}
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: {Fn::Sub: "arn:aws:s3:::${Bucket}/*"}

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}
      Policies:
        - PolicyName: start-workers
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow  # EC2 cannot limit this one by a tag
                Action: ec2:DescribeInstances
                Resource: "*"
              - Effect: Allow
                Action: ec2:RunInstances
                Resource: arn:aws:ec2:*:*:instance/*
                Condition: {StringEquals: {aws:RequestTag/ray-cluster-name: {Ref: ClusterName}}}
              - Effect: Allow  # what a launch uses or makes beside the instance
                Action: ec2:RunInstances
                Resource:
                  - {Fn::Sub: "arn:aws:ec2:*:*:security-group/${Nodes.GroupId}"}
                  - arn:aws:ec2:*::image/*
                  - arn:aws:ec2:*:*:key-pair/*
                  - arn:aws:ec2:*:*:network-interface/*
                  - arn:aws:ec2:*:*:spot-instances-request/*
                  - arn:aws:ec2:*:*:subnet/*
                  - arn:aws:ec2:*:*:volume/*
              - Effect: Allow  # only at a launch, or the head could give its tag to any instance
                Action: ec2:CreateTags
                Resource: arn:aws:ec2:*:*:instance/*
                Condition: {StringEquals: {ec2:CreateAction: RunInstances}}
              - Effect: Allow
                Action: [ec2:CreateTags, ec2:TerminateInstances]
                Resource: arn:aws:ec2:*:*:instance/*
                Condition: {StringEquals: {aws:ResourceTag/ray-cluster-name: {Ref: ClusterName}}}
              - Effect: Allow  # for an account's first spot machine
                Action: iam:CreateServiceLinkedRole
                Resource: "*"
                Condition: {StringEquals: {iam:AWSServiceName: spot.amazonaws.com}}
              - Effect: Allow
                Action: iam:PassRole
                Resource: {Fn::GetAtt: [WorkerRole, Arn]}
              - Effect: Allow  # to look up the machine image
                Action: ssm:GetParameters
                Resource: arn:aws:ssm:*::parameter/aws/service/*

  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: fsray-worker, Roles: [{Ref: WorkerRole}]}

  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: fsray-head, Roles: [{Ref: HeadRole}]}
